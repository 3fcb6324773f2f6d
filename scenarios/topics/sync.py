"""Rollouts from vLLM: weight sync, server faults, and the correction for a sampler whose log-probs differ.

Every adapter arrives trained, since a new one is zero and would hide a lost one.
"""

from dataclasses import replace

from ..kinds import Parity, Refusal, Run, ServerFault, Sync
from ..recordings import Recording
from ..runs import BASE, GENTLE, GRPO_ONLY, SERVED
from ..vocabulary import END_OF_TURN, EOS, ORDINARY

# No prompt comes twice in a run, so a completion's prompt tells which rollout it is of.
FULL = BASE.but(live=True, use_vllm=True, model=SERVED, max_steps=3, learning_rate=0.1)
LORA = FULL.but(model=replace(SERVED, lora=True), learning_rate=0.5)
MERGED = LORA.but(vllm_sync="merged")
TIED = SERVED.but(tie_word_embeddings=True)
WRAPPERS = ("checkpoint", "compile")
# vLLM caches whole blocks, of 128 tokens on a CPU. These prompts share one.
ONE_PREFIX = Recording((129, 130, 131, 132, 133, 134), one_prompt=True)
FILTERED = LORA.but(temperature=0.7, top_k=12, top_p=0.9, min_p=0.02)
OVERLAP = LORA.but(vllm_overlap=True, vllm_importance_sampling_mode="token_truncate", max_steps=4)
RLOO = Run({name: value for name, value in LORA.options.items() if name not in GRPO_ONLY}, LORA.model, algorithm="rloo")


def sync(name: str, claim: str, run: Run, fault: ServerFault | None = None, full: bool = False) -> Sync:
    controls = {"half the step": run.but(learning_rate=run.options["learning_rate"] / 2)}
    if run.options.get("vllm_overlap"):
        controls = {"no correction": run.but(vllm_importance_sampling_correction=False)}
    if run.options["top_k"]:
        controls = {"no filters": run.but(top_k=0, top_p=1.0, min_p=None), "temperature 1": run.but(temperature=1.0)}
    is_plain = run.model.lora and not run.model.modules_to_save and run.options.get("vllm_sync") != "merged"
    sends_adapter = is_plain and fault != ServerFault("without_adapters")
    return Sync(f"sync/{name}", claim, run, controls, sends_adapter=sends_adapter, trouble=fault, full_only=full)


def refusal(name: str, claim: str, run: Run, fault: ServerFault, names: str) -> Refusal:
    return Refusal(f"sync/{name}", claim, run, fault, names)


WITH_A_SERVER = [
    sync("full", "Each rollout comes from the weights as the last step left them, and old files are removed.", FULL),
    sync("adapter", "Only the adapter is sent, under a new name each time, and the old one is unloaded.", LORA),
    sync("merged", "An adapter is merged into what is sent, and the frozen weights stay bit for bit.", MERGED),
    sync(
        "modules-to-save",
        "A module in modules_to_save reaches the server, and its frozen copy does not.",
        LORA.but(model=replace(LORA.model, modules_to_save=("lm_head",))),
    ),
    sync("tied", "A tied head reaches a server that holds it untied.", FULL.but(model=TIED)),
    sync(
        "checkpoint-wrapper",
        "Weights go under their unwrapped names, through the wrapper of activation checkpointing.",
        FULL.but(model=replace(SERVED, wrappers=WRAPPERS[:1]).but(use_cache=False)),
    ),
    sync(
        "wrappers",
        "Weights go under their unwrapped names, through the wrappers of checkpointing and of torch.compile.",
        FULL.but(model=replace(SERVED, wrappers=WRAPPERS)),
    ),
    sync(
        "wrappers-adapter",
        "So does an adapter, whose wrong names vLLM would accept silently.",
        LORA.but(model=replace(LORA.model, wrappers=WRAPPERS)),
    ),
    sync(
        "fsdp-full",
        "Under FSDP, every weight is all-gathered and sent.",
        FULL.but(devices=2, fsdp=True, per_device_train_batch_size=4),
        full=True,
    ),
    sync(
        "fsdp-merged",
        "Under FSDP, an adapter is merged with each all-gathered weight.",
        MERGED.but(devices=2, fsdp=True, per_device_train_batch_size=4),
    ),
    sync(
        "fsdp-adapter",
        "Under FSDP, the all-gathered adapter is sent, and a group that spans devices comes from one request.",
        LORA.but(devices=2, fsdp=True, per_device_train_batch_size=6, max_steps=2),
        full=True,
    ),
    sync(
        "prefix-cache",
        "The prefix cache holds no KV blocks of the old weights once the new are loaded.",
        FULL.but(recording=ONE_PREFIX, max_steps=2),
    ),
    sync("filters", "The server samples with the temperature and the filters, and its gap allows for them.", FILTERED),
    sync(
        "stop-tokens",
        "The server stops at every stop token of the model's.",
        LORA.but(model=replace(LORA.model, stop_ids=(EOS, END_OF_TURN, *ORDINARY[:4]))),
    ),
    sync(
        "reused-rollouts",
        "After two steps on one rollout, the server has both.",
        LORA.but(num_iterations=2, max_steps=4, epsilon=10.0),
        full=True,
    ),
    sync("resume", "A resumed run sends its weights before its first rollout.", LORA.but(interrupted_after=1)),
    sync("rloo", "RLOO keeps the server on its weights too.", RLOO.but(live=True, learning_rate=0.1), full=True),
    sync("overlap", "A rollout that is sampled ahead is one version behind, and is corrected for that.", OVERLAP),
    sync(
        "overlap-resume",
        "A rollout that was sampled ahead is saved with the run.",
        OVERLAP.but(interrupted_after=2),
        full=True,
    ),
    sync("late-server", "A server that is not up yet is waited for.", LORA, ServerFault("late")),
    sync(
        "killed",
        "A server that dies in a sync gets the weights once it is back.",
        FULL,
        ServerFault("killed_in_a_sync", 1),
    ),
    sync(
        "restarted",
        "What a server samples after a restart with its first weights is not trained on.",
        FULL,
        ServerFault("restarted", 1),
    ),
    sync("restarted-adapter", "An adapter that a restart has lost is loaded again.", LORA, ServerFault("restarted", 1)),
    sync("slow", "A request that hangs is retried.", LORA.but(vllm_request_timeout=3.0), ServerFault("slow", 1)),
    sync(
        "malformed",
        "A reply with too few completions, an unknown token or broken JSON is retried.",
        LORA,
        ServerFault("malformed"),
    ),
    sync(
        "no-adapters", "A server that takes no adapter is sent merged weights.", LORA, ServerFault("without_adapters")
    ),
    refusal(
        "deaf",
        "A server that ignores new weights stops the run before step 1, however small the steps.",
        FULL.but(learning_rate=1e-7),
        ServerFault("deaf"),
        "stale",
    ),
    refusal("stale", "A server that goes stale stops the run, which is saved.", LORA, ServerFault("deaf", 1), "stale"),
    refusal(
        "unbound-module",
        "A server that skips one module of the adapter stops the run.",
        LORA,
        ServerFault("half_deaf"),
        "adapter",
    ),
    refusal("another-model", "A server on another base stops the run.", LORA, ServerFault("another_model"), "model"),
    refusal(
        "another-tokenizer", "So does one with another tokenizer.", FULL, ServerFault("another_tokenizer"), "tokenizer"
    ),
    refusal(
        "raw-log-probs",
        "A server whose log-probs leave out the temperature stops the run, and the flag is named.",
        FILTERED,
        ServerFault("raw_log_probs"),
        "--logprobs-mode",
    ),
    refusal(
        "no-dev-mode",
        "A server that cannot reload stops the run, and the variable is named.",
        FULL,
        ServerFault("without_dev_mode"),
        "VLLM_SERVER_DEV_MODE",
    ),
    refusal(
        "no-lora-updating",
        "A server that takes no adapter stops a run that insists on one, and the variable is named.",
        LORA.but(vllm_sync="adapter"),
        ServerFault("without_adapters"),
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING",
    ),
    refusal(
        "gone",
        "A server that does not come back stops the run, which is saved.",
        LORA.but(vllm_server_timeout=1.0),
        ServerFault("gone", 2),
        "vllm_server_timeout",
    ),
]

MISMATCHED = Recording(sampler_gap=0.6)
RANGE = {"vllm_importance_sampling_clip_min": 0.7, "vllm_importance_sampling_clip_max": 1.4}
CORRECTED = BASE.but(recording=MISMATCHED, **RANGE)
MODES = {
    "token_truncate": "Each token is weighted by its ratio to the sampler, which is held within a range.",
    "token_mask": "A token whose ratio to the sampler is out of range is dropped, and the others are weighted.",
    "sequence_truncate": "Each completion is weighted by its ratio to the sampler, which is held within a range.",
    "sequence_mask": "A completion whose ratio to the sampler is out of range is dropped, and the others are weighted.",
}
METRICS = (
    *(f"sampling/sampling_logp_difference/{statistic}" for statistic in ("mean", "max")),
    *(f"sampling/importance_sampling_ratio/{statistic}" for statistic in ("min", "mean", "max")),
    "sampling/frac_modified_importance_sampling_ratio",
)


def in_mode(mode: str, run: Run = CORRECTED) -> Run:
    return run.but(vllm_importance_sampling_mode=mode)


def uncorrected(run: Run) -> dict[str, Run]:
    return {"no correction": run.but(vllm_importance_sampling_correction=False)}


# Gentle, or one token's ratio of 18 makes most of the gradient, and its rounding alone can pass the bound.
REUSED = in_mode("token_truncate", GENTLE.but(recording=MISMATCHED, beta=0.5, **RANGE))
VESPO = in_mode("token_mask", GENTLE.but(recording=Recording(sampler_gap=0.4), loss_type="vespo", **RANGE))
OFF_POLICY = BASE.but(
    recording=MISMATCHED,
    per_device_train_batch_size=16,
    off_policy_mask_threshold=0.02,
    vllm_importance_sampling_correction=False,
)

# Truncated and masked importance sampling. These use no server.
CORRECTIONS = [
    *(
        Parity(
            f"sync/correction-{mode.replace('_', '-')}",
            claim,
            in_mode(mode),
            {f"the mode {other}": in_mode(other) for other in MODES if other != mode}
            | {"no lower limit": in_mode(mode).but(vllm_importance_sampling_clip_min=None)}
            | {"no upper limit": in_mode(mode).but(vllm_importance_sampling_clip_max=None)},
            metrics=METRICS,
        )
        for mode, claim in MODES.items()
    ),
    Parity(
        "sync/correction-reused",
        "The correction is that of the policy which began the rollout, and leaves the KL term alone.",
        REUSED,
        uncorrected(REUSED),
    ),
    Parity(
        "sync/correction-vespo",
        "VESPO takes the correction into a completion's weight, and not a second time.",
        VESPO,
        uncorrected(VESPO),
    ),
    Parity(
        "sync/correction-off-policy-mask",
        "The off-policy mask measures from the sampler, also where nothing is corrected.",
        OFF_POLICY,
        {"no mask": OFF_POLICY.but(off_policy_mask_threshold=None)},
    ),
]

SCENARIOS = [*WITH_A_SERVER, *CORRECTIONS]
