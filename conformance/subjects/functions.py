"""Advantages and a loss given as plain functions, which the reference's loop then calls in fp32."""

from dataclasses import replace
from typing import Any

from ..api.declaration import merged
from ..api.job import Job
from ..oracle.run import Oracle
from ..oracle.trainer import Variant
from .declarations import declaration_of

# The functions that a scenario about each part can check
PARTS = {"advantages": ("selection", "advantages", "token_advantages"), "objective": ("objective",)}


class FunctionsSubject:
    def __init__(self, functions: Any, names: tuple[str, ...] | None = None) -> None:
        self.functions, self.trainer_class = functions, type(functions)
        self.names = names or tuple(part for part in PARTS if self.methods_of(part))
        self.conformance = merged({}, functions) | {"supports": ["grpo"]}

    def methods_of(self, *parts: str) -> dict[str, Any]:
        found = {name: getattr(self.functions, name, None) for part in parts for name in PARTS[part]}
        return {name: method for name, method in found.items() if callable(method)}

    def only(self, name: str) -> "FunctionsSubject":
        """The other part stays the oracle's, so that neither hides behind the other's faults or limits."""
        return FunctionsSubject(self.functions, (name,))

    def train(self, job: Job) -> None:
        declaration = replace(declaration_of(self), **self.methods_of(*self.names))
        Oracle(Variant(declaration, fp64=False)).train(job)
