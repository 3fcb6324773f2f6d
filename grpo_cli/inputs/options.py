"""Reading options from a YAML file and from flags, with no regard yet to their types."""

from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any

import yaml

from conformance.api.yaml_files import load_yaml

from ..errors import BadInput
from .text_files import read_text

# Names that may look like a number or a date, and keep their spelling: 007, 1.10, 2026-01-31
NAMES_AS_TYPED = ("run_name", "output_dir")


def read_config(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        options, node = load_yaml(text), yaml.compose(text)
    except yaml.YAMLError as error:
        hint = "\nIt has no-break spaces, as text copied from a web page may. Retype them." if "\xa0" in text else ""
        raise BadInput(f"{path} is not valid YAML: {error}{hint}") from error
    if options is None or node is None:
        return {}
    if not isinstance(options, dict):
        raise BadInput(f"{path} must map option names to values, as in `learning_rate: 1e-5`.")
    options, lines = {str(name).replace("-", "_"): value for name, value in options.items()}, dict[str, int]()
    for key, value in node.value:
        name, line = str(key.value).replace("-", "_"), key.start_mark.line + 1
        if name in lines:
            raise BadInput(f"{path} sets {name} more than once, on lines {lines[name]} and {line}.")
        lines[name] = line
        if name in NAMES_AS_TYPED and isinstance(options[name], int | float | date):
            options[name] = value.value
    return options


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
