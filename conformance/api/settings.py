"""The settings of one `grpo-check` run. They reach its workers, and their ranks, in one environment variable."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import NamedTuple

VARIABLE = "GRPO_CHECK_SETTINGS"
STAND_IN = "stand-in"

Environment = Mapping[str, str | None]  # None removes a variable.


class KnownCase(NamedTuple):
    """Where generated cases are known to fail."""

    case: str
    stage: str | None = None
    metrics: Sequence[str] = ()


@dataclass(frozen=True)
class Settings:
    subject: str = ""
    time_limit: float = 0  # Seconds for each scenario, or 0 for no limit
    scratch: str | None = None  # A folder that the command removes, as a worker that is killed cannot clean up
    compiler: str = "inductor"  # The torch.compile back end of the subject `compile`
    neuron_cores: int = 0  # How many the machine has, if the run is on Trainium
    vllm_url: str | None = None  # A real server, in place of the fake one
    bf16: bool = False  # Run each scenario in bf16.
    cases: Sequence[str] = ()  # The ids of generated scenarios to run in place of all others
    more_cases: Sequence[str] = ()  # And to run beside them
    known_cases: Sequence[KnownCase] = ()
    explore: int = 0
    seed: int = 0
    proves_soundness: bool = False  # Run each scenario's controls, even where the project's tests have run them.
    device: str = "cpu"  # Of --device: an accelerator's type, such as "cuda" or "neuron", or STAND_IN
    accelerators: int = 0  # How many the machine has, if they are real
    gpus: str = ""  # As CUDA_VISIBLE_DEVICES lists them. A run on one device is shown only the first.
    lazy: bool = False  # On XLA, the static-shape trainer uses plain lazy tensors and replays no graph.

    @property
    def device_type(self) -> str:
        """As torch names it."""
        return "neuron" if self.device == STAND_IN else self.device

    @classmethod
    def current(cls) -> "Settings":
        return cls(**json.loads(os.environ.get(VARIABLE, "{}")))

    def as_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}


def update_environment(changes: Environment) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def environment(changes: Environment) -> Iterator[None]:
    """Afterwards the whole environment is as it was, whatever the block has set."""
    before = dict(os.environ)
    update_environment(changes)
    try:
        yield
    finally:
        update_environment(dict.fromkeys(os.environ) | before)
