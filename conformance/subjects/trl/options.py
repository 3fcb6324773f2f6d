"""A job's options in the terms of whichever release of TRL is installed."""

from collections.abc import Iterable
from dataclasses import fields
from difflib import get_close_matches
from typing import Any

from ...api.job import Job, Unsupported
from ...oracle import load as oracle
from ..declarations import values_when_absent
from .releases import has_feature, lacks_loss_type


def options_of(config_classes: Iterable[Any]) -> dict[str, Any]:
    """The entries of a declaration that follow from the fields of a trainer's configs."""
    takes = {option.name for config_class in config_classes for option in fields(config_class) if option.init}
    return {"takes": takes, "fixed": {} if "shuffle_dataset" in takes else {"shuffle_dataset": True}}


def preferred_options(config_class: Any) -> dict[str, Any]:
    """Substitutes for what an old release lacks, so that it can run the scenarios that are about something else."""
    options: dict[str, Any] = {"loss_type": "grpo"} if lacks_loss_type("dapo") else {}
    if "use_bias_correction_kl" not in config_class.__dataclass_fields__:
        options["use_bias_correction_kl"] = False
    return options


def translated(job: Job, config_class: Any) -> dict[str, Any]:
    own, configs = options_of([config_class]), oracle.module("extras.config")
    options, known, when_absent = dict(job.options), own["takes"], values_when_absent() | own["fixed"]
    if lacking := [name for name in options if name not in known and options[name] != when_absent.get(name, ...)]:
        hint = "".join(f" Did you mean {near}?" for near in get_close_matches(lacking[0], known, 1, cutoff=0.85))
        raise Unsupported(f"{config_class.__name__} has no option {', '.join(lacking)}.{hint}")
    loss_type, scale = options.get("loss_type", ""), options.get("scale_rewards")
    if lacks_loss_type(loss_type):
        raise Unsupported(f"This release of TRL has no loss_type {loss_type!r}.")
    if scale and not has_feature("batch_scaling"):
        if scale == "batch":
            raise Unsupported("This release of TRL has no scale_rewards 'batch'.")
        options["scale_rewards"] = scale == "group"

    if 0 < options.get("warmup_steps", 0) < 1 and "warmup_ratio" in known:  # As transformers 4 calls it
        options |= {"warmup_ratio": options["warmup_steps"], "warmup_steps": 0}

    if job.at_defaults:
        return options | {"bf16": False}
    # What a job leaves out has the reference's default, whatever a subclass's default is.
    reference = configs.GRPOConfig if job.algorithm == "grpo" else configs.RLOOConfig
    defaults = {
        option.name: option.default
        for option in fields(reference)
        if option.name not in ("output_dir", "use_cpu", "fsdp")
    }
    return {name: value for name, value in (defaults | options | job.tuning).items() if name in known}
