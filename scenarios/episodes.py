"""Episodes with tools, as data: what the model says in each turn, and what each call must be answered with."""

from typing import NamedTuple


class Call(NamedTuple):
    tool: str
    number: int

    @property
    def text(self) -> str:
        """As the chat template writes it."""
        return f'[{self.tool}{{"to": {self.number}}}]'


class Turn(NamedTuple):
    words: int  # Before its calls
    calls: tuple[Call, ...] = ()


NEVER_STOPS = Turn(1000)
NEGATIVE, UNKNOWN = "not to", "Tool ten not found."  # The second is in the words of TRL.


def add(*numbers: int) -> tuple[Call, ...]:
    return tuple(Call("add", number) for number in numbers)


def count(number: int) -> tuple[Call, ...]:
    return (Call("sum", number),)


# `add` answers with that many words, and raises for a negative number. An environment's `sum` keeps a running total.
PLANS: dict[str, tuple[Turn, ...]] = {
    "no call": (Turn(5),),
    "one call": (Turn(3, add(2)), Turn(4)),
    "a short call": (Turn(0, add(1)), Turn(2)),
    "two turns": (Turn(3, add(1)), Turn(0, add(3)), Turn(3)),
    "two calls at once": (Turn(0, add(2, 1)), Turn(3)),
    "a tool that raises": (Turn(3, add(-1)), Turn(2)),
    "an unknown tool": (Turn(0, (Call("ten", 1),)), Turn(3)),
    "too long an answer": (Turn(3, add(90)), Turn(2)),
    "no end after the answer": (Turn(0, add(2)), NEVER_STOPS),
    "counts once": (Turn(3, count(2)), Turn(2)),
    "counts twice": (Turn(0, count(1)), Turn(0, count(4)), Turn(3)),
}
