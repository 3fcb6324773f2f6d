"""Checking a value against its type annotation with pydantic, and saying in words what would do."""

import json
from collections.abc import Iterable, Mapping
from enum import Enum
from functools import cache
from numbers import Integral, Real
from os import PathLike, fspath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

Rules = Mapping[str, Any]  # From an option's name to its annotation


def at_least(minimum: int) -> Any:
    return Field(ge=minimum, description=f"a whole number of at least {minimum}")


def finite(description: str, **bounds: Any) -> Any:
    return Field(allow_inf_nan=False, description=f"a number {description}", **bounds)


def one_of(choices: Iterable[str]) -> Any:
    """For choices that are known only at run time, such as a registry's."""
    return Literal[*choices]


Count = Annotated[int, at_least(0)]
PositiveCount = Annotated[int, at_least(1)]
Finite = Annotated[float, finite("that is finite")]
Positive = Annotated[float, finite("above 0", gt=0)]
NotNegative = Annotated[float, finite("of at least 0", ge=0)]
Fraction = Annotated[float, finite("from 0 to 1", ge=0, le=1)]
BelowOne = Annotated[float, finite("from 0 up to, but not including, 1", ge=0, lt=1)]
Folder = Annotated[str, Field(description="the path of a folder")]


@cache
def rules_of(options: type) -> Rules:
    """The annotations of a class and of its bases."""
    return get_type_hints(options, include_extras=True)


def check_values(config: object, rules: Rules) -> None:
    refuse(broken_rules(config, rules))


def broken_rules(config: object, rules: Rules) -> list[str]:
    return [
        f"{name}={getattr(config, name)!r} is not supported: set it to {expected(rule)}."
        for name, rule in rules.items()
        if hasattr(config, name) and not accepts(rule, getattr(config, name))
    ]


def refuse(problems: list[str]) -> None:
    """In one error, so that a user can mend them all at once."""
    if problems:
        raise ValueError("\n".join(problems))


def accepts(rule: Any, value: object) -> bool:
    """Strictly, since a config keeps the value as it was given: "0.1" is no number, and 1 is not True."""
    try:
        adapter(rule).validate_python(builtin(value), strict=True)
    except ValidationError:
        return False
    return True


@cache
def adapter(rule: Any) -> TypeAdapter[Any]:
    return TypeAdapter(rule)


def builtin(value: object) -> object:
    """Scripts also give numpy's numbers, tuples, paths and the enums of transformers."""
    match value:
        case list() | tuple():
            return [builtin(item) for item in value]
        case Enum():
            return value.value
        case bool() | np.bool_():
            return bool(value)
        case Integral():
            return int(value)
        case Real():
            return float(value)
    return fspath(value) if isinstance(value, PathLike) else value


def from_json(name: str, value: Any) -> Any:
    """`HfArgumentParser` leaves a dict as the JSON that was typed. Any other value is given back."""
    try:
        return json.loads(value) if isinstance(value, str) and value.startswith("{") else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name}={value!r:.80} is not valid JSON: {error}.") from error


def expected(rule: Any) -> str:
    """Completes "set it to ..."."""
    origin, parts = get_origin(rule), get_args(rule)
    if origin is Annotated:
        described = [part.description for part in parts[1:] if isinstance(part, FieldInfo) and part.description]
        return described[-1] if described else expected(parts[0])
    if origin in (Union, UnionType):
        return ", or ".join(map(expected, parts))
    if origin is Literal:
        return "one of " + ", ".join(map(repr, parts))
    if origin is list:
        return f"a list in which each entry is {expected(parts[0])}"
    return {bool: "True or False", NoneType: "None", str: "text", dict: "a dict"}[origin or rule]
