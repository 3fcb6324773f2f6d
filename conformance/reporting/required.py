"""`--require`: the topics and kinds of fault that a check must not leave unchecked."""

from collections.abc import Iterable
from difflib import get_close_matches

from ..api.results import CannotRun
from .coverage import NOT_CHECKED, Coverage, coverage_of, items_of, kind_id


def required_names(words: Iterable[str]) -> list[str]:
    """A kind may be given in its words, as in "sampling/stale sampler weights"."""
    kinds = coverage_of(items_of([]))
    topics = list(dict.fromkeys(each.topic for each in kinds))
    known, names = [*topics, *(each.id for each in kinds)], []
    for word in (part.strip().rstrip("/") for part in ",".join(words).split(",") if part.strip()):
        topic, _, kind = word.partition("/")
        names.append(kind_id(topic, kind) if kind else topic)
        if names[-1] not in known:
            hint = "".join(f" Did you mean {near}?" for near in get_close_matches(names[-1], known, 1))
            choices = [each.id for each in kinds if each.topic == topic] or topics
            raise CannotRun(
                f"--require has {word!r}, which is neither a topic nor a kind of fault.{hint} "
                f"Choose from {', '.join(choices)}."
            )
    return list(dict.fromkeys(names))


def unchecked(name: str, coverage: list[Coverage]) -> list[Coverage]:
    """What keeps a requirement from being met. A topic needs each of its basic kinds, at least in part."""
    of_topic = [each for each in coverage if each.topic == name]
    needed = [each for each in of_topic if each.is_basic] or of_topic or [each for each in coverage if each.id == name]
    return [each for each in needed if each.status == NOT_CHECKED]
