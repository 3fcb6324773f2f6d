"""The arguments that only some jobs give a trainer. A subclass's constructor need not take them."""

import inspect
from typing import Any

from ..api.declaration import INPUTS
from ..api.job import Job

ARGUMENTS = {
    "evaluation": "eval_dataset",
    "loading": "peft_config",
    "tools": "tools",
    "environments": "environment_factory",
}


def optional_arguments(job: Job) -> dict[str, Any]:
    arguments = {"rollout_func": job.rollout_func, "peft_config": job.peft_config}
    arguments |= {"tools": job.tools, "environment_factory": job.environment_factory}
    if job.eval_rows:
        from datasets import Dataset

        arguments["eval_dataset"] = Dataset.from_list(job.eval_rows)
    return {name: value for name, value in arguments.items() if value is not None}


def inputs_for(trainer_class: type) -> list[str]:
    """Every kind of input that its constructor leaves a way in for."""
    parameters = inspect.signature(trainer_class).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return [name for name in INPUTS if takes_any or name not in ARGUMENTS or ARGUMENTS[name] in parameters]
