"""The kinds of scenario. All are plain data: `conformance` runs and judges them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .recordings import Recording
from .vocabulary import EOS


@dataclass(frozen=True)
class Model:
    family: str = "llama"  # A model type of transformers
    options: tuple[tuple[str, Any], ...] = ()  # For its config
    lora: bool = False
    pad_is_eos: bool = False
    stop_ids: tuple[int, ...] = (EOS,)

    def but(self, **options: Any) -> "Model":
        return replace(self, options=tuple((dict(self.options) | options).items()))


@dataclass(frozen=True)
class Run:
    """One training run."""

    options: Mapping[str, Any]  # Under the names of trl.GRPOConfig
    model: Model = field(default_factory=Model)
    recording: Recording = field(default_factory=Recording)
    rewards: tuple[str, ...] = ("spread",)  # Names in scenarios.rewards
    live: bool = False  # The subject samples for itself, and only the prompts of the recording are used.
    tuning: Mapping[str, Any] = field(default_factory=dict)  # Options that must not change the result

    def but(self, **changes: Any) -> "Run":
        """A copy with other fields or options."""
        own = {name: changes.pop(name) for name in list(changes) if name in self.__dataclass_fields__}
        own.setdefault("options", {**self.options, **changes})
        return replace(self, **own)


@dataclass(frozen=True)
class Scenario:
    id: str
    claim: str
    run: Run
    core: bool = field(default=False, kw_only=True)  # A subject must support one of these to be checked at all.
    full_only: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class Parity(Scenario):
    """The subject must train as the reference does in fp64."""

    # Each is the run with its point missed. The suite must tell it apart, or the scenario has not reached its case.
    controls: Mapping[str, Run]
    same_as: Run | None = None  # For an invariance: the run that the reference makes instead
    metrics: tuple[str, ...] = ()  # Logged values to compare, beyond the reward and the loss


@dataclass(frozen=True)
class Distribution(Scenario):
    """The tokens that the subject samples must follow its policy, as it stood at each step."""

    controls: Mapping[str, Mapping[str, Any]]  # Wrong sampling options, which the same tokens must rule out


@dataclass(frozen=True)
class Graphs(Scenario):
    """A whole run on XLA must stay within these counts, with no fallback to the host."""

    warm_steps: int  # Nothing may compile after these.
    most_graphs: int
    most_reads_per_step: int
    most_padding: float = 1 / 3
    contrast: Run | None = None  # The reference makes this run on the same device, and must break the limits.
