"""What the stand-in device has done since the process began."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Counts:
    operations: int = 0
    reads: int = 0  # The times that the host has waited. Copies with no operation between them are one.
    fallbacks: Counter[str] = field(default_factory=Counter)
    graphs: list[str] = field(default_factory=list)  # The code of each that torch.compile has given it
    operations_at_last_read: int = -1

    def note_read(self) -> None:
        self.reads += self.operations != self.operations_at_last_read
        self.operations_at_last_read = self.operations


COUNTS = Counts()
