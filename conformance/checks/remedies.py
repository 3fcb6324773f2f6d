"""From why a run was declined to what would get it checked. An adapter declines in words of its own."""

import re

from ..api.job import Unsupported
from ..api.results import NotChecked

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


def remedy_of(error: Unsupported) -> str:
    """Empty if the reason is all that is known."""
    if isinstance(error, NotChecked):
        return error.remedy
    matches = ((re.search(pattern, str(error)), remedy) for pattern, remedy in REMEDIES.items())
    return next((match.expand(remedy) for match, remedy in matches if match), "")
