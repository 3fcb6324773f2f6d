"""Several devices must give the update, the metrics and the gradient norm of one.

Every run has uneven token counts, a group that spans devices, tied embeddings, KL, clipping and AdamW.
"""

from dataclasses import replace

from ..kinds import Distribution, Model, Run, Sharded
from ..recordings import Recording
from ..runs import ADAM, BASE, RLOO
from ..vocabulary import EOS, ORDINARY

FULL = Model("qwen2").but(tie_word_embeddings=True)
LORA = replace(FULL, lora=True)
RUN = ADAM.but(model=FULL, beta=0.5, max_grad_norm=0.3, max_steps=2, saves=True)
METRICS = ("grad_norm", "kl", "entropy", "reward_std", "completions/mean_length", "num_tokens")
# Sizes do not divide evenly, and an adapter's matrices have fewer rows than some runs have devices.
SLACK = 0.08


def on(devices: int, per_device: int, run: Run = RUN, **changes: object) -> Run:
    return run.but(devices=devices, per_device_train_batch_size=per_device, **changes)


def sharded(name: str, claim: str, run: Run, weights: float = 1, optimizer: float = 1, full: bool = False) -> Sharded:
    controls = {"no KL": run.but(beta=0.0)}
    if run.options["max_grad_norm"]:
        controls["no clipping"] = run.but(max_grad_norm=0.0)
    return Sharded(
        f"sharding/{name}",
        claim,
        run,
        controls,
        metrics=METRICS,
        most_weights=weights + SLACK,
        most_optimizer=optimizer + SLACK,
        full_only=full,
    )


SCENARIOS = [
    sharded(
        "replicas",
        "Two data-parallel ranks all-reduce every gradient, with a global token count.",
        on(2, 6),
        full=True,
    ),
    sharded(
        "replicas-lora",
        "Two data-parallel ranks all-reduce the adapter's gradient, with a global token count and entropy quantile.",
        on(2, 6, model=LORA, top_entropy_quantile=0.53),
    ),
    sharded(
        "fsdp-lora",
        "FSDP over four devices trains an adapter, offloads, holds a quarter of the bytes, and saves for plain PEFT.",
        on(4, 2, model=LORA, fsdp=True, activation_offloading=True),
        weights=1 / 4,
        optimizer=1 / 4,
    ),
    sharded(
        "fsdp-adapter",
        "FSDP over two devices trains an adapter with nothing offloaded.",
        on(2, 6, model=LORA, fsdp=True),
        weights=1 / 2,
        optimizer=1 / 2,
        full=True,
    ),
    sharded(
        "fsdp-full",
        "FSDP over three devices, which divide no size evenly, trains every weight with accumulation.",
        on(3, 2, fsdp=True, gradient_accumulation_steps=2),
        weights=1 / 3,
        optimizer=1 / 3,
    ),
    sharded(
        "tensor-parallel",
        "Two tensor-parallel ranks all-reduce the gradient of a norm that each applies to its local heads.",
        on(2, 8, model=Model("qwen3").but(tie_word_embeddings=True), tensor_parallel_size=2),
        weights=0.55,  # The embeddings are replicated.
        optimizer=0.55,
    ),
    sharded(
        "2d-lora",
        "FSDP and tensor parallelism on a 2 x 2 mesh train an adapter.",
        on(4, 6, model=LORA, fsdp=True, tensor_parallel_size=2),
        weights=0.3,
        optimizer=0.4,  # One matrix of each pair is replicated in its tensor-parallel group.
    ),
    sharded(
        "zero1",
        "Three ZeRO-1 ranks that each keep a third of the optimizer's state end with the same weights.",
        on(3, 4, zero1=True, weight_decay=0.1),
        optimizer=1 / 3,
    ),
    sharded(
        "resume",
        "Full training on a 2 x 2 mesh that is resumed in the middle of a rollout goes on as if uninterrupted.",
        on(4, 6, fsdp=True, tensor_parallel_size=2, num_iterations=2, interrupted_after=1, epsilon=10.0),
        weights=0.3,
        optimizer=0.3,
        full=True,
    ),
    sharded(
        "rloo",
        "RLOO's baseline and penalty take in the whole of a group that spans devices.",
        on(2, 6, RLOO.but(model=LORA, beta=0.5, max_steps=2)),
        full=True,
    ),
    Distribution(
        "sharding/sampling",
        "Under FSDP no two ranks draw the same samples, none waits for another, and the weights are all-gathered once.",
        on(
            2,
            48,
            BASE.but(
                live=True, fsdp=True, num_generations=32, max_completion_length=24, max_steps=2, learning_rate=2.0
            ),
            model=replace(FULL, stop_ids=(EOS, *ORDINARY[:2])),
            recording=Recording((3, 11, 7, 14, 9, 5)),
            tuning={"sampling_chunk_tokens": 2},
        ),
        {"another temperature": {"temperature": 0.5}},
        most_gathers=1.2,
    ),
]
