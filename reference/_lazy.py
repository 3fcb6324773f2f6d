"""Import paths that lead to `extras/public.py`, which loads only if one is used. Nothing here is about GRPO."""

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent
NAMES = {
    "": "Completion EngineError GRPOConfig GRPOTrainer RLOOConfig RLOOTrainer truncate_with_protected_tokens",
    ".keeping": "CheckpointError Keeper Progress Skips Symptoms check_unused find_checkpoint",
    ".rewards": "RewardError",
    ".rloo": "RLOOTrainer rloo_advantages rloo_loss",
    ".serving": "Completion EngineError FirstRank VllmSampler check_correction check_vllm_options sampling_requests "
    "warn_of_extremes",
    ".settings": "Conventions GRPOConfig RLOOConfig",
    ".trainer": "GRPOTrainer",
    ".truncation": "truncate_with_protected_tokens",
    ".usual_rewards": "answers_in exact_match length_penalty math_answer text_of think_format",
}


def exported() -> list[str]:
    return NAMES[""].split() if (FOLDER / "extras").is_dir() else []


def install(package: str) -> Callable[[str], Any]:
    """Gives the package's `__getattr__`."""

    def find(path: str, name: str) -> Any:
        if name not in NAMES[path].split():
            raise AttributeError(f"module {package + path!r} has no attribute {name!r}")
        if not (FOLDER / "extras").is_dir():
            raise AttributeError(f"{name} needs {package}/extras, which this copy lacks. Use Trainer and Config.")
        return getattr(import_module(".extras.public", package), name)

    for path in NAMES.keys() - {""}:
        if package + path not in sys.modules:
            if (FOLDER / f"{path[1:]}.py").exists() or (FOLDER / path[1:] / "__init__.py").exists():
                continue  # A fork has taken the name for a module of its own.
            sys.modules[package + path] = module = module_from_spec(ModuleSpec(package + path, None))
            vars(module)["__all__"] = NAMES[path].split()
            setattr(sys.modules[package], path[1:], module)
        vars(sys.modules[package + path])["__getattr__"] = partial(find, path)
    return partial(find, "")
