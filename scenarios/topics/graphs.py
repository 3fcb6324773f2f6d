"""Compiles, host fallbacks and device reads over a whole run, with sampling, KL, AdamW and a schedule."""

from dataclasses import replace

from ..kinds import Graphs
from ..recordings import Recording
from ..runs import BASE, LORA, RLOO, SERVED
from ..vocabulary import EOS, ORDINARY

RUN = BASE.but(
    live=True,
    model=LORA,
    max_completion_length=20,
    temperature=1.2,
    top_k=40,
    top_p=0.98,
    min_p=0.001,
    beta=0.1,
    optim="adamw_torch",
    learning_rate=1e-3,
    lr_scheduler_type="linear",
    max_grad_norm=1.0,
)
# One for the update, and one for every 16 sampled tokens.
READS = 3

# Two prompts make a step. No length comes twice, so a trainer that compiles for each length cannot settle.
ONE_BUCKET = (8, 9, 10, 11, 12, 13, 14, 15)
THREE_BUCKETS = (10, 11, 56, 57, 118, 119, 12, 13, 58, 60, 121, 123, 125, 127, 15, 14, 63, 61)

SCENARIOS = [
    Graphs(
        "graphs/one-bucket",
        "With prompts of 9 to 16 tokens, at most 8 graphs compile, all in step 1.",
        RUN.but(recording=Recording(ONE_BUCKET), max_steps=6),
        warm_steps=1,
        most_graphs=8,
        most_reads_per_step=READS,
        # Shorter, since the reference compiles a graph for every token that it samples.
        contrast=RUN.but(
            recording=Recording(ONE_BUCKET), max_steps=2, per_device_train_batch_size=4, max_completion_length=3
        ),
    ),
    Graphs(
        "graphs/three-buckets",
        "With prompts of up to 16, 64 and 128 tokens, nothing compiles once each bucket is warm.",
        RUN.but(recording=Recording(THREE_BUCKETS), max_steps=9),
        warm_steps=3,
        most_graphs=24,
        most_reads_per_step=READS,
    ),
    Graphs(
        "graphs/varying-completions",
        "Completions that stop early, at varying lengths, compile nothing after step 1, and at most 20% is padding.",
        RUN.but(model=replace(LORA, stop_ids=(EOS, *ORDINARY[:5])), recording=Recording(ONE_BUCKET), max_steps=12),
        warm_steps=1,
        most_graphs=8,
        most_reads_per_step=READS,
        most_padding=0.2,
    ),
    Graphs(
        "graphs/reused-rollouts",
        "In bf16, accumulation and a second pass over a rollout compile nothing after step 1.",
        RUN.but(
            recording=Recording(ONE_BUCKET),
            bf16=True,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            num_iterations=2,
            max_steps=6,
        ),
        warm_steps=1,
        most_graphs=8,
        most_reads_per_step=READS,
    ),
    Graphs(
        "graphs/whole-objective",
        "Sequence ratios, both masks, a changing bonus, a late sync and a rate equal to Adam's epsilon compile once.",
        RUN.but(
            recording=Recording(ONE_BUCKET),
            importance_sampling_level="sequence",
            off_policy_mask_threshold=0.1,
            top_entropy_quantile=0.5,
            use_adaptive_entropy=True,
            entropy_target=9.0,
            sync_ref_model=True,
            ref_model_sync_steps=3,
            num_iterations=2,
            max_steps=4,
            learning_rate=2**-10,
            adam_epsilon=2**-11,
        ),
        warm_steps=1,
        most_graphs=8,
        most_reads_per_step=READS + 1,  # The entropies
    ),
    Graphs(
        "graphs/rloo",
        "RLOO with its KL penalty compiles nothing after step 1.",
        RLOO.but(
            live=True, model=LORA, recording=Recording(ONE_BUCKET), max_completion_length=20, beta=0.1, max_steps=4
        ),
        warm_steps=1,
        most_graphs=8,
        most_reads_per_step=READS + 1,  # The log-probs, for the penalty
        full_only=True,
    ),
    Graphs(
        "graphs/vllm",
        "Syncing an adapter, checking the server and correcting for its filters compile nothing after step 1.",
        RUN.but(model=replace(SERVED, lora=True), recording=Recording(ONE_BUCKET), use_vllm=True, max_steps=4),
        warm_steps=1,
        most_graphs=8,
        most_reads_per_step=4,  # The update, the adapter, the log-probs that check the server, and what filters keep
        most_reads_in_warm_up=24,  # And the search for a trial update that is large enough
    ),
    Graphs(
        "graphs/sharded",
        "FSDP and tensor parallelism (2 x 2), with truncated prompts and offloading, compile nothing after step 1.",
        RUN.but(
            recording=Recording(THREE_BUCKETS),
            max_prompt_length=16,
            activation_offloading=True,
            devices=4,
            fsdp=True,
            tensor_parallel_size=2,
            per_device_train_batch_size=4,
            max_steps=3,
        ),
        warm_steps=1,
        most_graphs=8,
        most_reads_per_step=READS,
    ),
    Graphs(
        "graphs/zero1",
        "Two data-parallel ranks with ZeRO-1 compile nothing after step 1.",
        RUN.but(recording=Recording(ONE_BUCKET), devices=2, zero1=True, max_steps=3),
        warm_steps=1,
        most_graphs=8,
        most_reads_per_step=READS + 2,  # XLA's CPU devices all-reduce and all-gather through the host.
        full_only=True,
    ),
]
