"""What can be learned of a run on Trainium without one: its graphs, and its updates as Neuron runs PyTorch."""

from dataclasses import replace

from ..kinds import AheadOfTime, Compilable, Distribution, Model, Parity
from ..recordings import Recording
from ..runs import ADAM, BASE, FAMILIES, LORA, SERVED
from .graphs import ONE_BUCKET, RUN

SHORT = RUN.but(recording=Recording(ONE_BUCKET), max_steps=1, max_completion_length=4, as_neuron=True)
VLLM = SHORT.but(model=replace(SERVED, lora=True), use_vllm=True)
TWO_BUCKETS = Recording((10, 11, 28, 30))
AS_NEURON = ADAM.but(model=FAMILIES["qwen3"], beta=0.5, max_steps=2, as_neuron=True, tuning={"logit_chunk_tokens": 16})

SCENARIOS = [
    Compilable(
        "trainium/rules",
        "Sampling with top-k, top-p and min-p, scoring, the gradient and AdamW break no rule of the compiler.",
        SHORT,
    ),
    Compilable(
        "trainium/rules-whole-objective",
        "Nor does training every weight in bf16, with sequence ratios, both masks, a bonus, a sync and offloading.",
        SHORT.but(
            model=Model().but(tie_word_embeddings=True),
            bf16=True,
            importance_sampling_level="sequence",
            off_policy_mask_threshold=0.1,
            top_entropy_quantile=0.5,
            entropy_coef=0.1,
            sync_ref_model=True,
            activation_offloading=True,
            tuning={"logit_chunk_tokens": 16},
        ),
        full_only=True,
    ),
    Compilable(
        "trainium/rules-vllm", "Nor do the checks of a vLLM server, and the correction for it.", VLLM, full_only=True
    ),
    Compilable(
        "trainium/rules-sharded",
        "Nor do FSDP and tensor parallelism on 2 x 2 devices, with their collectives.",
        SHORT.but(as_neuron=False, devices=4, fsdp=True, tensor_parallel_size=2, per_device_train_batch_size=4),
        full_only=True,
    ),
    Parity(
        "trainium/parity",
        "With functionalization off and 32-bit integers, as on Neuron, the update is still right.",
        AS_NEURON,
        {"no KL": AS_NEURON.but(beta=0.0)},
    ),
    Parity(
        "trainium/zero1-resume",
        "Two such data-parallel ranks with ZeRO-1 that are resumed go on as if uninterrupted.",
        AS_NEURON.but(devices=2, per_device_train_batch_size=4, zero1=True, interrupted_after=1),
        {"no momentum": AS_NEURON.but(adam_beta1=0.0)},
        full_only=True,
    ),
    Parity(
        "trainium/tensor-parallel",
        "Two such tensor-parallel ranks, with explicit collectives, give the update of one.",
        AS_NEURON.but(model=LORA, devices=2, tensor_parallel_size=2, max_steps=1, beta=0.0, tuning={}),
        {"half the step": AS_NEURON.but(model=LORA, max_steps=1, beta=0.0, learning_rate=0.025)},
        full_only=True,
    ),
    Distribution(
        "trainium/sampling",
        "Samples drawn as on Neuron follow the policy, under top-k and top-p.",
        BASE.but(
            live=True,
            as_neuron=True,
            model=LORA,
            num_generations=32,
            per_device_train_batch_size=64,
            max_completion_length=24,
            top_k=20,
            top_p=0.9,
        ),
        {"no filters": {"top_k": 0, "top_p": 1.0}},
        full_only=True,
    ),
    AheadOfTime(
        "trainium/ahead-of-time",
        "Under neuron_parallel_compile a run compiles exactly its real graphs, calling no reward and saving nothing.",
        SHORT.but(recording=TWO_BUCKETS, max_steps=2, saves=True, sync_ref_model=True),
    ),
    AheadOfTime(
        "trainium/ahead-of-time-vllm",
        "And one that samples from vLLM needs no server for that.",
        VLLM,
        full_only=True,
    ),
]
