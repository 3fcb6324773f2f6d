"""From why a run was declined to what would get it checked. An adapter declines in words of its own."""

import re

from ..api.job import Unsupported
from ..api.results import NotChecked, Result

NAMES = r"(\w+(?:, \w+)*)"
REMEDIES = {
    rf"no option {NAMES}": r"take the option \1",
    r"has (\w+) fixed at": r"take the option \1",
    r"TRL has no (\w+ '\w+')": r"take \1",
    r"the log has no (.*)\.": r"log \1",
    r"no samples were reported": "report samples",
    r"recorded completions were never asked for": "sample through job.sampler",
    r"as declared it shows nothing": "check it without its declaration",
}
# What an adapter's author is told, and what to say where the adapter is the suite's own
FOR_A_KNOWN_TRAINER = {
    r" If it does, list that in `supports`\.| An option that it can set belongs in `takes`\.": "",
    r"The subject does not support ": "{title} lacks, or the suite does not drive it with, ",
    r"declare support for ": "drive {title} with ",
    r"apply job\.tuning, and list it in applies_tuning": "take that tuning option",
    r"set guards_server": "guard against a faulty server",
}


def remedy_of(error: Unsupported) -> str:
    """Empty if the reason is all that is known."""
    if isinstance(error, NotChecked):
        return error.remedy
    matches = ((re.search(pattern, str(error)), remedy) for pattern, remedy in REMEDIES.items())
    return next((match.expand(remedy) for match, remedy in matches if match), "")


def reword_for_a_known_trainer(result: Result, title: str) -> None:
    def reworded(text: str) -> str:
        for pattern, words in FOR_A_KNOWN_TRAINER.items():
            text = re.sub(pattern, words.format(title=title), text)
        return text

    result.remedy = reworded(result.remedy)
    if result.status == "unsupported":
        result.message = reworded(result.message)
    for gap in result.details.get("left_out", {}).values():
        gap.update({name: reworded(text) for name, text in gap.items()})
