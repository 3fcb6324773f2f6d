"""What the coverage of a check is made of."""

from dataclasses import dataclass

DROP_K, ADD_FULL, BOTH = "drop -k", "add --full", "drop -k and add --full"
OF_THE_COMMAND = (DROP_K, ADD_FULL, BOTH)  # The remedies that ask nothing of the subject


@dataclass(frozen=True)
class Item:
    """One thing that bears on a kind of fault, such as a scenario."""

    topic: str
    kind: str
    is_checked: bool
    remedy: str = ""  # If it is not, an order such as "declare 'resume'"
    source: str = ""  # Such as the scenario's id
    reason: str = ""
    is_basic: bool = False  # Requiring the topic requires this kind.
