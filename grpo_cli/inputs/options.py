"""Reading options from a YAML file and from flags, with no regard yet to their types."""

from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any

import yaml

from ..errors import BadInput
from .text_files import read_text

# Names that may look like a number or a date, and keep their spelling: 007, 1.10, 2026-01-31
NAMES_AS_TYPED = ("run_name", "output_dir")


def read_config(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        options, node = yaml.safe_load(text), yaml.compose(text)
    except yaml.YAMLError as error:
        hint = "\nIt has no-break spaces, as text copied from a web page may. Retype them." if "\xa0" in text else ""
        raise BadInput(f"{path} is not valid YAML: {error}{hint}") from error
    if options is None or node is None:
        return {}
    if not isinstance(options, dict):
        raise BadInput(f"{path} must map option names to values, as in `learning_rate: 1e-5`.")
    names = [str(key.value).replace("-", "_") for key, _ in node.value]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise BadInput(f"{path} sets {', '.join(repeated)} more than once.")
    as_typed = {key.value: value.value for key, value in node.value if key.value in NAMES_AS_TYPED}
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
