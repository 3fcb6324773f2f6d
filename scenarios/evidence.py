"""What shows that a scenario reached its case, where no control can.

A control is another run of the oracle. It cannot show that a subject did shuffle, offload or shard, as those must
change no result. Each name here is of a function in `conformance.checks.evidence`, which looks at the subject's run.
"""

from fnmatch import fnmatchcase

# Without these, a pass shows nothing.
OF_THE_POINT = {
    "shuffled": "rewards/shuffled resume/shuffled",
    "saved_to_resume": "resume/* sharding/resume sync/*resume trainium/zero1-resume",
    "tuned": "invariance/small-rows invariance/no-checkpointing sampling/small-waves",
    "offloaded": "offload/full offload/rloo offload/checkpointed",
    "memory_measured": "offload/bytes",
    "wrapped": "offload/*names sync/wrappers* sync/checkpoint-wrapper",
    "split": "sharding/sampling sync/fsdp-* trainium/tensor-parallel",
    "lost_in_bf16": "objective/bf16-small-step",
    "rounded_to_bf16": "objective/bf16-scale*",
    "has_dropout": "logprobs/*dropout*",
    "merged": "sync/merged sync/fsdp-merged",
    "sent_an_adapter": "sync/adapter sync/fsdp-adapter",
    "stopped_otherwise": "sync/stop-tokens",
    "shared_a_block": "sync/prefix-cache",
}
# Without these, a pass shows less.
OF_A_PART = {
    "tuned": "logprobs/long-rows logprobs/large-vocabulary logprobs/long-and-large",
    "moments_reported": "sharding/* trainium/zero1-resume",
    "loss_compared": "metrics/*",
}


def evidence_for(scenario_id: str, table: dict[str, str]) -> list[str]:
    return [name for name, ids in table.items() if any(fnmatchcase(scenario_id, each) for each in ids.split())]
