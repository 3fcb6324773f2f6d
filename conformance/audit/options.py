"""The oracle's config for a recorded run, and the options that it lacks."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from grpo_runtime.options import CONVENTION_RULES

from ..api.declaration import Declaration
from ..api.options import WHEN_ABSENT
from ..api.results import CannotRun
from ..oracle import load as oracle
from ..oracle.run import default_of_a_run
from ..trace.format import Header

# TRL's options that change a result and that the oracle lacks: the stage that each acts at, and its neutral value
LACKING: dict[str, tuple[str, Any]] = {
    "repetition_penalty": ("sampling", 1.0),
    "generation_kwargs": ("sampling", {}),
    "vllm_structured_outputs_regex": ("sampling", None),
    "vllm_guided_decoding_regex": ("sampling", None),
    "neftune_noise_alpha": ("log-probs", None),
    "optim_args": ("update", None),
    "optim_target_modules": ("update", None),
}
STAGE_OF_FUNCTION = {
    "advantages": "advantages",
    "token_advantages": "advantages",
    "selection": "masks",
    "objective": "loss",
}
# What None stands for in some releases of TRL
FOR_NONE = {"top_k": 0, "top_p": 1.0, "max_completion_length": 2**31, "max_grad_norm": 0.0, "shuffle_dataset": False}


def config_for(header: Header, changed: Mapping[str, Any]) -> Any:
    """Of one process that has the whole batch. It also has the options that the core lacks, for declared functions."""
    base = getattr(oracle.module("config"), "RLOOConfig" if header.algorithm == "rloo" else "Config")
    given = {**WHEN_ABSENT, **header.options, **changed}
    given |= {name: value for name, value in FOR_NONE.items() if given.get(name, value) is None}
    given |= {name: value for name, value in header.conventions.items() if name in CONVENTION_RULES}
    given["warmup_steps"] = given.get("warmup_steps") or given.get("warmup_ratio") or 0
    if not header.continues_last_turn:
        given["chat_template_kwargs"] = {"continue_final_message": False} | (given.get("chat_template_kwargs") or {})
    known = {each.name for each in fields(base)} - {"optim"}  # The trace says which optimizer really ran.
    config_class = type(base.__name__, (base,), {"__getattr__": default_of_a_run})
    try:
        given["per_device_train_batch_size"] = given["per_device_train_batch_size"] * header.data_parallel_size
        config = config_class(**{name: value for name, value in given.items() if name in known})
    except (KeyError, TypeError, ValueError) as error:
        raise CannotRun(f"The oracle cannot take the run's options: {error}") from error
    vars(config).update({name: value for name, value in given.items() if name not in known and not hasattr(base, name)})
    return config


def lacking(header: Header, config: Any, declaration: Declaration) -> Iterator[tuple[str, str]]:
    """Each stage that the options keep from being judged, and why."""
    for name, (stage, neutral) in LACKING.items():
        if (value := vars(config).get(name)) not in (None, neutral):
            yield stage, f"The oracle has no option {name}, which is {value!r:.80}."
    for name in header.declared_functions:
        if not getattr(declaration, name, None):
            reason = f"The trainer declares its own `{name}`, and a trace holds no code. Give its class with --trainer."
            yield STAGE_OF_FUNCTION.get(name, "masks"), reason
    is_known = header.algorithm == "rloo" or config.loss_type in oracle.module("losses").LOSS_TYPES
    if not is_known and not declaration.objective:
        yield "loss", f"The oracle has no loss_type {config.loss_type!r}. Declare its `objective`, and give --trainer."


def for_patterns(config: Any, header: Header) -> dict[str, Any]:
    """The counts that a wrong factor may be."""
    sizes = {"steps_per_generation": config.micro_batches_per_rollout, "processes": header.data_parallel_size}
    return vars(config) | sizes | {"per_device_train_batch_size": config.micro_batch_size // header.data_parallel_size}
