"""The options that this trainer reads. Each annotation is both the type that mypy checks and the rule for a value.

Everything below `config` takes `NeuronOptions`, so it needs no TRL, and a misspelt option is a type error.
"""

import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Protocol

from pydantic import AfterValidator, Field

from grpo_runtime.options import GRPOOptions, RLOOOptions
from grpo_runtime.validation import Count, Finite, Folder, NotNegative, Positive, PositiveCount, at_least, rules_of

Size = Annotated[int, at_least(2)]
Buckets = Annotated[list[Size], Field(min_length=1)]
JsonDict = Annotated[str, Field(pattern=r"^\{", description="one written as JSON"), AfterValidator(json.loads)]

STOP_STRING_KEYS = ("stop_strings", "stop")  # As transformers and vLLM name them
GENERATION_KEYS = (*STOP_STRING_KEYS, "stop_token_ids")
Text = Annotated[str, Field(min_length=1, description="text that is not empty")]
GENERATION_RULES = {**dict.fromkeys(STOP_STRING_KEYS, Text | list[Text] | None), "stop_token_ids": list[Count] | None}
Optimizer = Literal[
    "adamw_torch",
    "adamw_torch_fused",
    "adamw_torch_xla",
    "sgd",
    "adamw_8bit",
    "adamw_bnb_8bit",
    "paged_adamw_8bit",
    "paged_adamw_32bit",
]


@dataclass(frozen=True)
class CheckedOptions(GRPOOptions, RLOOOptions, Protocol):
    """One loop serves both algorithms. It reads an option that only one has after a look at `algorithm`."""

    # Batches
    generation_batch_size: Size
    steps_per_generation: PositiveCount

    # Sampling and precision
    repetition_penalty: Positive
    generation_kwargs: dict[str, Any] | None
    fp16: bool
    tf32: bool | None
    full_determinism: bool

    # Static shapes
    prompt_buckets: Buckets | None
    row_buckets: Buckets | None
    max_row_tokens: Size | None
    logit_chunk_tokens: PositiveCount
    sampling_chunk_tokens: PositiveCount
    max_cache_bytes: PositiveCount | None
    skip_flat_groups: bool | None
    try_largest_first: bool
    verify_model: bool

    # Devices
    backend: Literal["auto", "xla", "compile", "eager"]
    compiler: Annotated[str, Field(description="the name of a back end of torch.compile")]
    xla_replay: bool
    capture_graphs: bool
    activation_checkpointing: bool | None
    gradient_checkpointing: bool | None
    zero1: bool
    spmd_devices: PositiveCount | None
    ddp_timeout: PositiveCount
    vllm_overlap: bool
    experimental: bool

    # Evaluation and logs
    num_generations_eval: PositiveCount | None
    per_device_eval_batch_size: PositiveCount
    eval_steps: NotNegative | None
    eval_pass_threshold: Finite
    logging_steps: NotNegative
    log_level: Literal["detail", "debug", "info", "warning", "error", "critical", "passive"]
    log_level_replica: Literal["detail", "debug", "info", "warning", "error", "critical", "passive"]
    log_unique_prompts: bool
    load_best_model_at_end: bool
    metric_for_best_model: str | None
    greater_is_better: bool | None

    # The Hub
    push_to_hub: bool
    hub_model_id: str | None
    hub_strategy: Literal["end", "every_save", "checkpoint", "all_checkpoints"]
    hub_private_repo: bool | None
    hub_always_push: bool
    hub_revision: str | None


@dataclass(frozen=True)
class ForwardedOptions(Protocol):
    """These have no rule here: transformers checks them, or whatever they are passed to."""

    lr_scheduler_kwargs: dict[str, Any] | None
    model_init_kwargs: dict[str, Any] | None
    trust_remote_code: bool
    router_aux_loss_coef: float | None
    vllm_importance_sampling_cap: float | None
    vllm_model_impl: str
    hub_token: str | None  # A rule would print it.

    logging_strategy: str
    logging_first_step: bool
    disable_tqdm: bool
    report_to: list[str]
    run_name: str | None
    project: str
    trackio_space_id: str | None
    trackio_bucket_id: str | None
    trackio_static_space_id: str | None

    eval_strategy: str
    eval_delay: float
    eval_on_start: bool
    save_only_model: bool
    resume_from_checkpoint: str | None


@dataclass(frozen=True)
class NeuronOptions(CheckedOptions, ForwardedOptions, Protocol):
    """A `NeuronGRPOConfig` or a `NeuronRLOOConfig` that has been built."""

    algorithm: Literal["grpo", "rloo"]
    world_size: int  # The data-parallel size
    local_process_index: int
    train_batch_size: int

    def get_warmup_steps(self, num_training_steps: int) -> int: ...

    def get_process_log_level(self) -> int: ...

    def validate(self) -> None: ...

    def check_values(self) -> None: ...


# A script may pass more than the protocol says, since TRL's `__post_init__` fills these in or converts them.
OPTION_RULES = {
    **rules_of(CheckedOptions),
    "output_dir": Folder | None,
    "optim": Optimizer,
    "save_strategy": Literal["no", "steps", "epoch", "best"],
    "generation_kwargs": dict[Any, Any] | JsonDict | None,
    "generation_batch_size": Size | None,
    "steps_per_generation": PositiveCount | None,
    "chat_template_kwargs": dict[Any, Any] | JsonDict | None,
    "scale_rewards": Annotated[
        Literal["group", "batch", "none"] | bool, Field(description="one of 'group', 'batch', 'none'")
    ],
}


def stop_strings_of(config: NeuronOptions) -> list[str]:
    given = [(config.generation_kwargs or {}).get(key) or [] for key in STOP_STRING_KEYS]
    return [string for each in given for string in ([each] if isinstance(each, str) else each)]
