"""A subject, with all that the suite reads from it."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from scenarios.kinds import Run

from .. import stand_in
from ..api.capabilities import Capabilities
from ..api.declaration import Declaration
from ..api.job import Subject
from ..api.known_failures import Known
from ..api.settings import Settings
from .declarations import declaration_of
from .functions import FunctionsSubject


@dataclass(frozen=True)
class LoadedSubject:
    adapter: Subject
    name: str  # What another process can load it by, or empty
    declaration: Declaration
    capabilities: Capabilities
    inherited_failures: Mapping[str, Known]  # Those of the release of a trainer that it is built on

    @classmethod
    def of(cls, adapter: Subject, name: str = "") -> "LoadedSubject":
        inherited = getattr(adapter, "inherited_failures", {})
        return cls(adapter, name, declaration_of(adapter), Capabilities.of(adapter), inherited)

    def for_run(self, run: Run) -> "LoadedSubject":
        return replace(self, declaration=self.declaration.at_defaults(run)) if run.at_defaults else self

    def described(self) -> dict[str, Any]:
        """For the head of a report."""
        capabilities, settings = self.capabilities, Settings.current()
        accelerator = "a stand-in for neuron" if capabilities.on_stand_in else settings.device
        device = capabilities.device + ", lazily" * settings.lazy
        if settings.device != "cpu":
            device = f"{device} on {accelerator}" if capabilities.is_compiled else accelerator
        return {
            "device": device,
            "path": inspect.getfile(getattr(self.adapter, "trainer_class", type(self.adapter))),
            "level": "functions" if isinstance(self.adapter, FunctionsSubject) else "trainer",
            "declared": self.declaration.described(),
            "replaced": dict(capabilities.replaced),
            "caveat": f"{capabilities.caveat} {stand_in.CAVEAT * capabilities.on_stand_in}".strip(),
        }
