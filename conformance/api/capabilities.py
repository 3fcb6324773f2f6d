"""Where a subject runs, and how it can be launched and measured there."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields

from scenarios.kinds import Run

from .settings import STAND_IN, Settings

NEURON_WORLD_SIZES = (1, 2, 4, 8, 32)  # On Trn2 and later


@dataclass(frozen=True)
class Capabilities:
    """A subject sets any of these as an attribute of the same name. Its features are in its declaration."""

    device: str = "cpu"  # Or "xla", "xla:CPU", "xla:NEURON", "compile:BACKEND"
    spmd: bool = False  # With sharded weights, one process drives all the XLA devices.
    gathers_in_graphs: bool = False  # Its all-gathers are compiled, so they cannot be counted. Follows `spmd` if unset.
    holds_cores: bool = False  # A process that has trained keeps its accelerator until it exits.
    world_sizes: Collection[int] | None = None  # The only ones that it can run at, if there is a limit
    applies_tuning: Collection[str] = ()  # The names in `job.tuning` that it acts on

    static_shapes: bool = False  # Even in eager mode, so on TorchNeuron graphs/ counts its fallbacks and reads.
    compiles_each_token: bool = False  # So it is given the shorter run, where a count of graphs has one.
    guards_server: bool = True  # With "vllm": it outlives a server's faults, and stops if the server is wrong.
    has_our_client: bool = False  # It promises more: adapters sent alone, old files removed, errors that name causes.
    # Why it cannot make a run whose options it takes, or nothing. It spares a generated case the search for that.
    declines: Callable[[Run], str] = lambda run: ""
    replaced: Mapping[str, str] = field(default_factory=dict)  # The trainer's parts that do not run, and what does
    caveat: str = ""  # For the head of the report

    @classmethod
    def of(cls, subject: object) -> "Capabilities":
        given = {each.name: getattr(subject, each.name) for each in fields(cls) if hasattr(subject, each.name)}
        given.setdefault("gathers_in_graphs", given.get("spmd", False))
        given["device"] = str(given.get("device", cls.device))  # It may be a torch.device.
        if Settings.current().device == "neuron":
            given |= {"holds_cores": True, "world_sizes": NEURON_WORLD_SIZES}
        return cls(**given)

    @property
    def on_xla(self) -> bool:
        return self.device.startswith("xla")

    @property
    def on_xla_cpu(self) -> bool:
        return self.device == "xla:CPU"

    @property
    def on_neuron_cores(self) -> bool:
        """On real Neuron cores, with either stack."""
        return self.device == "xla:NEURON" or Settings.current().device == "neuron"

    @property
    def on_torch_neuron(self) -> bool:
        """Or on its stand-in."""
        return Settings.current().device_type == "neuron"

    @property
    def on_stand_in(self) -> bool:
        return Settings.current().device == STAND_IN

    @property
    def is_compiled(self) -> bool:
        return self.on_xla or self.device.startswith("compile")
