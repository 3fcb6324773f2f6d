"""Telling which trainer a user's class is built on. Its shims must be in place before that trainer is imported."""

import ast
import os
from collections.abc import Collection
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...api.results import CannotRun
from ...api.settings import Settings
from ...api.versions import DISTRIBUTIONS, TITLES

PEERS = ("verl", "swift", "openrlhf", "unsloth", "tunix")
ONLY_ON_A_CPU = ("verl", "openrlhf", "tunix")  # Their shims replace the trainer's own handling of devices.
# Nothing is fetched, and no usage is reported.
ENVIRONMENT = {"USE_TORCH_XLA": "0", "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
ENVIRONMENT |= {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "WANDB_MODE": "disabled"}


def subject_class(peer: str) -> Any:
    """This imports the trainer, with its shims."""
    if not find_spec(peer):
        raise CannotRun(
            f"{TITLES[peer]} is not installed here. Install grpo-conformance in the environment that has "
            f"{DISTRIBUTIONS[peer]}, or run `nox -s 'conformance-peers({peer})'` in a clone."
        )
    if Settings.current().device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif peer in ONLY_ON_A_CPU:
        raise CannotRun(f"The suite can drive {TITLES[peer]} only on a CPU. Leave out --device.")
    os.environ.update(ENVIRONMENT)
    return import_module(f".{peer}.trainer", __package__).Subject


def peer_in_source(where: str, class_name: str, visited: Collection[str] = ()) -> str | None:
    """The one that the class inherits from, with nothing imported. An adapter that only calls one is left alone."""
    try:
        tree = ast.parse(source_of(where).read_bytes())
    except (OSError, SyntaxError, ValueError):  # Importing it will say what is wrong.
        return None
    imported: dict[str, str] = {}  # Full dotted names, by the names that they have here
    bases: dict[str, list[str]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported |= {each.asname: each.name for each in node.names if each.asname}
            imported |= {top_of(each.name): top_of(each.name) for each in node.names if not each.asname}
        elif isinstance(node, ast.ImportFrom):
            module = [*where.split(".")[: -node.level], *filter(None, [node.module])]
            imported |= {each.asname or each.name: ".".join([*module, each.name]) for each in node.names}
        elif isinstance(node, ast.ClassDef):
            bases[node.name] = [ast.unparse(base).partition("[")[0] for base in node.bases]
    ancestors = [class_name]
    for name in ancestors:
        ancestors += [base for base in bases.get(name, []) if base not in ancestors]
    paths = [imported[top] + name[len(top) :] for name in ancestors if (top := top_of(name)) in imported]
    origins = set(map(top_of, paths))
    if "trl" in origins:  # Unsloth rewrites TRL's trainer where that stands.
        return "unsloth" if "unsloth" in map(top_of, imported.values()) else None
    elsewhere = (
        peer_in_source(path.rpartition(".")[0], path.rpartition(".")[2], {*visited, path})
        for path in paths
        if path not in visited
    )
    return next((peer for peer in PEERS if peer in origins), None) or next(filter(None, elsewhere), None)


def top_of(dotted: str) -> str:
    return dotted.partition(".")[0]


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
