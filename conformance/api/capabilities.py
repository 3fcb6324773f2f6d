"""Where a subject runs, and how it can be launched and measured there."""

from collections.abc import Collection
from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Capabilities:
    """A subject sets any of these as an attribute of the same name. Its features are in its declaration."""

    device: str = "cpu"  # Or "xla", "xla:CPU", "xla:NEURON", "compile:BACKEND"
    spmd: bool = False  # With sharded weights, one process drives all the XLA devices.
    gathers_in_graphs: bool = False  # Its all-gathers are compiled, so they cannot be counted. Follows `spmd` if unset.
    holds_cores: bool = False  # A process that has trained keeps its accelerator until it exits.
    world_sizes: Collection[int] | None = None  # The only ones that it can run at, if there is a limit
    applies_tuning: Collection[str] = ()  # The names in `job.tuning` that it acts on

    @classmethod
    def of(cls, subject: object) -> "Capabilities":
        given = {field.name: getattr(subject, field.name) for field in fields(cls) if hasattr(subject, field.name)}
        given.setdefault("gathers_in_graphs", given.get("spmd", False))
        given["device"] = str(given.get("device", cls.device))  # It may be a torch.device.
        return cls(**given)

    @property
    def on_xla(self) -> bool:
        return self.device.startswith("xla")

    @property
    def on_xla_cpu(self) -> bool:
        return self.device == "xla:CPU"

    @property
    def on_neuron(self) -> bool:
        return self.device == "xla:NEURON"

    @property
    def is_compiled(self) -> bool:
        return self.on_xla or self.device.startswith("compile")
