"""Advantages and a loss given as plain functions, which the reference's loop then calls in fp32."""

from dataclasses import replace
from typing import Any

from ..api.declaration import merged
from ..api.job import Job
from ..oracle.run import Oracle
from ..oracle.trainer import Variant
from .declarations import declaration_of

NAMES = ("advantages", "objective")


class FunctionsSubject:
    def __init__(self, functions: Any, names: tuple[str, ...] | None = None) -> None:
        self.functions, self.trainer_class = functions, type(functions)
        self.names = names or tuple(name for name in NAMES if callable(getattr(functions, name, None)))
        self.conformance = merged({}, functions) | {"supports": ["grpo"]}

    def only(self, name: str) -> "FunctionsSubject":
        """The other function stays the oracle's, so that neither hides behind the other's faults or limits."""
        return FunctionsSubject(self.functions, (name,))

    def train(self, job: Job) -> None:
        declaration = replace(declaration_of(self), **{name: getattr(self.functions, name) for name in self.names})
        Oracle(Variant(declaration, fp64=False)).train(job)
