"""Turning the values of flags and of YAML into the types of a config's fields.

A value that fits no reading is passed on, so that the config's own validation names it and says what would do.
"""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import fields
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, get_type_hints

import yaml
from pydantic import ConfigDict, TypeAdapter, ValidationError

from conformance.api.yaml_files import load_yaml

from ..errors import BadInput

# The configs take True and False for these, though TRL and transformers annotate them as text.
ALSO_BOOLEAN = ("scale_rewards", "resume_from_checkpoint", "fsdp")
PATHS = ("output_dir", "resume_from_checkpoint")
SCIENTIFIC_NOTATION = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")


def coerce_options(
    options: Mapping[str, Any], config_class: type, other_names: Collection[str], owner: str
) -> dict[str, Any]:
    """`other_names` are suggested for a misspelt option, beside the config's own."""
    hints = get_type_hints(config_class)
    types = {field.name: hints[field.name] for field in fields(config_class) if field.init}
    for name in options:
        if name not in types:
            hint = "".join(f" Did you mean {near}?" for near in get_close_matches(name, [*types, *other_names], 1))
            raise BadInput(f"{owner} has no option {name!r}.{hint}")
    return {name: coerce(name, value, types[name]) for name, value in options.items()}


def coerce(name: str, value: Any, annotation: Any) -> Any:
    if fits({}, annotation):  # transformers lets a dict be text too, but then the text is JSON.
        return with_floats(parse(name, value))
    if isinstance(value, bool):
        if not value and name.endswith("_strategy"):
            return "no"  # YAML reads a bare `no` as false.
        if is_text("words", annotation) and not fits(value, annotation) and name not in ALSO_BOOLEAN:
            raise BadInput(f"{name} needs a value in words. In YAML, put it in quotes.")
    if is_text(value, annotation):
        is_in_home = name in PATHS and value.startswith("~")
        return str(Path(value).expanduser()) if is_in_home else cast_to(annotation, value)
    value = parse(name, value)
    if isinstance(value, list) and fits([], annotation) and not fits(value, annotation):
        value = [parse(name, item) for item in value]
    return cast_to(annotation, value)


def cast_to(annotation: Any, value: Any) -> Any:
    """2.0 becomes a whole number, 2024 text, and one value a list of it, where the annotation asks for that."""
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, bool) for item in items):
        return value  # pydantic would take a flag whose number was forgotten as 1.
    for candidate in (value, items):
        if fits(candidate, annotation):
            return candidate
        with suppress(ValidationError):
            return adapter(annotation).validate_python(candidate)
    return value


def is_text(value: Any, annotation: Any) -> bool:
    """Whether it stands for itself, and is not to be parsed."""
    if not isinstance(value, str) or value.lower() in ("true", "false"):
        return False
    return fits(value, annotation) or fits([value], annotation)


def parse(name: str, value: Any) -> Any:
    """Text is read as YAML, which covers JSON."""
    if not isinstance(value, str):
        return value
    try:
        return None if value == "None" else with_floats(load_yaml(value))
    except yaml.YAMLError as error:
        raise BadInput(f"The value of {name}, {value!r:.200}, could not be read: {error}") from error


def with_floats(value: Any) -> Any:
    """YAML 1.1 reads 1e-5 as text."""
    if isinstance(value, dict):
        return {key: with_floats(item) for key, item in value.items()}
    return float(value) if isinstance(value, str) and SCIENTIFIC_NOTATION.fullmatch(value) else value


def fits(value: Any, annotation: Any) -> bool:
    try:
        adapter(annotation).validate_python(value, strict=True)
    except ValidationError:
        return False
    return True


@cache
def adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True))
