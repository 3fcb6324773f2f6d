"""Recording TRL's trainer as Unsloth rewrites it."""

from contextlib import ExitStack

from ..subjects.peers.conventions import UNSLOTH
from .notes import Notes
from .trl import TrlStep, TrlView


class UnslothView(TrlView):
    conventions, drops_adapter = TrlView.conventions | UNSLOTH, True

    def watch(self, stack: ExitStack, notes: Notes) -> None:
        UnslothStep(stack, self.trainer, notes)


class UnslothStep(TrlStep):
    def metrics(self) -> dict[str, float]:
        """Its `kl` is a mean over completions, where TRL's is over tokens."""
        return {name: value for name, value in super().metrics().items() if name != "kl"}
