"""Telling which trainer a user's class is built on. Its shims must be in place before that trainer is imported."""

import ast
import os
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...api.results import CannotRun
from ...api.versions import DISTRIBUTIONS, TITLES

PEERS = ("verl", "swift", "openrlhf", "unsloth", "tunix")
# No GPU is opened, nothing is fetched, and no usage is reported.
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "USE_TORCH_XLA": "0", "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
ENVIRONMENT |= {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "WANDB_MODE": "disabled"}


def subject_class(peer: str) -> Any:
    """This imports the trainer, with its shims."""
    if not find_spec(peer):
        raise CannotRun(
            f"{TITLES[peer]} is not installed here. Install grpo-conformance in the environment that has "
            f"{DISTRIBUTIONS[peer]}, or run `nox -s 'conformance-peers({peer})'` in a clone."
        )
    os.environ.update(ENVIRONMENT)
    return import_module(f".{peer}.trainer", __package__).Subject


def peer_in_source(where: str, class_name: str) -> str | None:
    """The one that the class inherits from, as far as its file shows. An adapter that only calls one is left alone."""
    try:
        tree = ast.parse(source_of(where).read_bytes())
    except (OSError, SyntaxError, ValueError):  # Importing it will say what is wrong.
        return None
    packages: dict[str, str] = {}  # By the name that something was imported as
    bases: dict[str, list[str]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = getattr(node, "module", None) or alias.name
                packages[(alias.asname or alias.name).partition(".")[0]] = path.partition(".")[0]
        elif isinstance(node, ast.ClassDef):
            bases[node.name] = [each.id for base in node.bases for each in ast.walk(base) if isinstance(each, ast.Name)]
    ancestors = [class_name]
    for name in ancestors:
        ancestors += [base for base in bases.get(name, []) if base not in ancestors]
    origins = {packages.get(name) for name in ancestors}
    if "trl" in origins and "unsloth" in packages.values():  # It rewrites TRL's trainer where that stands.
        return "unsloth"
    return next((peer for peer in PEERS if peer in origins), None)


def source_of(where: str) -> Path:
    """Of a file or a module, with nothing imported."""
    if where.endswith(".py"):
        return Path(where)
    folders, origin = None, None
    for part in where.split("."):
        spec = PathFinder.find_spec(part, folders)
        folders, origin = (list(spec.submodule_search_locations or []), spec.origin) if spec else ([], None)
    return Path(origin or "")


def peer_among(ancestors: tuple[type, ...]) -> str | None:
    packages = {cls.__module__.partition(".")[0].replace("UnslothGRPOTrainer", "unsloth") for cls in ancestors}
    return next((peer for peer in PEERS if peer in packages), None)
