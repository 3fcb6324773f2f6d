"""Options from a YAML file and from flags, turned into the types of a config's fields."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from datetime import date
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from .errors import BadInput
from .text import read_text

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")


def read_config(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        options, node = yaml.safe_load(text), yaml.compose(text)
    except yaml.YAMLError as error:
        raise BadInput(f"{path} is not valid YAML: {error}") from error
    if options is None or node is None:
        return {}
    if not isinstance(options, dict):
        raise BadInput(f"{path} must map option names to values, as in `learning_rate: 1e-5`.")
    names = [str(key.value).replace("-", "_") for key, _ in node.value]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise BadInput(f"{path} sets {', '.join(repeated)} more than once.")
    as_typed = {key.value: value.value for key, value in node.value if key.value in ("run_name", "output_dir")}
    options |= {name: text for name, text in as_typed.items() if isinstance(options[name], int | float | date)}
    return {str(name).replace("-", "_"): value for name, value in options.items()}


def read_flags(words: Sequence[str]) -> dict[str, Any]:
    """`--name value`, `--name=value`, `--name one two` for a list, and `--name` alone for true."""
    flags: dict[str, list[str]] = {}
    name = None
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            name = name.replace("-", "_")
            flags[name] = [value] if equals else []
        elif name is None:
            raise BadInput(f"{word!r} does not follow an option. Options are written --name VALUE.")
        else:
            flags[name].append(word)
    return {name: values if len(values) > 1 else values[0] if values else True for name, values in flags.items()}


def typed(options: Mapping[str, Any], config_class: Any, other_names: Collection[str], owner: str) -> dict[str, Any]:
    types = {field.name: str(field.type) for field in fields(config_class) if field.init}
    for name in options:
        if name not in types:
            hint = "".join(f" Did you mean {near}?" for near in get_close_matches(name, [*types, *other_names], 1))
            raise BadInput(f"{owner} has no option {name!r}.{hint}")
    return {name: convert(name, value, types[name]) for name, value in options.items()}


def convert(name: str, value: Any, annotation: str) -> Any:
    is_text = re.search(r"\bstr\b", annotation) and "dict" not in annotation
    if is_text and name.endswith("_strategy") and value is False:
        return "no"  # YAML reads a bare `no` as false.
    if (
        is_text
        and isinstance(value, bool)
        and name not in ("scale_rewards", "resume_from_checkpoint", "fsdp")
        and "bool" not in annotation
    ):
        raise BadInput(f"{name} needs a value in words. In YAML, put it in quotes.")
    if is_text and isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, str) and (not is_text or value.lower() in ("true", "false")):
        try:
            value = None if value == "None" else yaml.safe_load(value)
        except yaml.YAMLError as error:
            raise BadInput(f"The value of {name}, {value!r}, could not be read: {error}") from error
    if is_text:
        is_path = isinstance(value, str) and name in ("output_dir", "resume_from_checkpoint") and value.startswith("~")
        return str(Path(value).expanduser()) if is_path else value
    if "list[" in annotation and value is not None:
        return [convert(name, item, "") for item in (value if isinstance(value, list) else [value])]
    value = with_numbers(value)
    return (
        int(value) if isinstance(value, float) and value.is_integer() and re.search(r"\bint\b", annotation) else value
    )


def with_numbers(value: Any) -> Any:
    """YAML 1.1 reads 1e-5 as text."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    return float(value) if isinstance(value, str) and NUMBER.fullmatch(value) else value
