"""What an axis is made of."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Condition = Mapping[str, tuple[str, ...]]  # Each of these axes has one of these values.


@dataclass(frozen=True)
class Value:
    text: str  # It follows "with".
    settings: Mapping[str, Any]  # Options, and what `runs.run_of` takes
    only_with: Condition  # Elsewhere it would have no effect, or no meaning.
    is_slow: bool  # The default run has it once, and not with every other value.


@dataclass(frozen=True)
class Axis:
    topic: str
    about: str
    values: Mapping[str, Value]  # The first is the default, and sets nothing.

    @property
    def default(self) -> str:
        return next(iter(self.values))


def value(text: str, only_with: Condition | None = None, *, is_slow: bool = False, **settings: Any) -> Value:
    return Value(text, settings, only_with or {}, is_slow)


def axis(topic: str, about: str, default: str, values: Mapping[str, Value], only_with: Condition | None = None) -> Axis:
    limited = {
        name: Value(each.text, each.settings, {**(only_with or {}), **each.only_with}, each.is_slow)
        for name, each in values.items()
    }
    return Axis(topic, about, {default: value(""), **limited})
