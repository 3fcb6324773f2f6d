"""An audit for the terminal, and as one HTML page that needs no script and no other file."""

import textwrap
from collections.abc import Iterator
from pathlib import Path

from grpo_runtime.terminal import printable

from ..reporting.html import position_of, rendered
from ..reporting.terminal import number
from .learning import Reward
from .report import IN_PART, NOT_CHECKED, RIGHT, WRONG, Audit

WIDTH = 118
CLASSES = {RIGHT: "pass", IN_PART: "pass", WRONG: "fail", NOT_CHECKED: "unsupported"}
REWARD_COLUMNS = ("weight", "mean", "None", "share", "by length", "own answer")


def reward_cells(reward: Reward) -> list[str]:
    def shown(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    answer = {True: "scores", False: "no gain", None: "not tried"}[reward.answer_scores]
    numbers = (reward.weight, "g"), (reward.mean, ".3g"), (reward.unscored, ".0%"), (reward.share, ".0%")
    return [*(shown(*each) for each in numbers), shown(reward.length_correlation, "+.2f"), answer]


def figures_sentence(audit: Audit) -> str:
    figures = audit.figures
    return (
        f"Of {figures['groups']} groups, {figures['flat_groups']:.0%} have equal rewards. A completion has "
        f"{figures['mean_length']:.3g} tokens on average, and {figures['truncated']:.0%} are cut off."
    ) + (
        f" Rounding to 16 bits loses {figures['lost_updates']:.0%} of the weights' updates."
        * bool(figures["lost_updates"])
    )


def wrapped(text: str, first: str = "    ") -> str:
    return textwrap.fill(text, WIDTH, initial_indent=first, subsequent_indent=" " * len(first), break_long_words=False)


def lines_of(audit: Audit) -> Iterator[str]:
    yield from (f"{name + ':':10}{text}" for name, text in audit.facts.items())
    yield f"\n{'stage':17}{'status':15}{'error':>8}{'bound':>9}"
    explained: set[str] = set()
    for each in audit.stages:
        status = each.status.upper() if each.status == WRONG else each.status
        yield f"{each.stage:17}{status:15}{number(each.error):>8}{number(each.bound):>9}  {each.about}"
        if each.status == WRONG:
            yield wrapped(f"Step {each.step}: {each.message}")
            texts = {"Found:   ": each.found, "Expected:": each.expected}
            yield from (f"    {label} {text}" for label, text in texts.items() if text)
            yield from [wrapped(f"Likely cause: {each.cause}")] * bool(each.cause)
        yield from (wrapped(f"Not checked: {reason}") for reason in each.not_checked if reason not in explained)
        explained.update(each.not_checked)
    if audit.figures:
        width = max(len(each.name) for each in audit.rewards) + 2
        rows = [("reward", REWARD_COLUMNS), *((each.name, reward_cells(each)) for each in audit.rewards)]
        yield f"\n{wrapped(figures_sentence(audit), '')}\n"
        yield from (f"{name:{max(width, 8)}}" + "".join(f"{cell:>11}" for cell in cells) for name, cells in rows)
    yield from ["\nWhy it may not be learning:"] * bool(audit.warnings)
    yield from (wrapped(warning, "  - ") for warning in audit.warnings)
    yield f"\n{wrapped(audit.verdict, '')}"


def text(audit: Audit) -> str:
    return printable("\n".join(lines_of(audit)))


def html(audit: Audit) -> str:
    largest = max((abs(each.advantage or 0) for group in audit.groups for each in group.completions), default=0)
    return rendered(
        Path(__file__).with_name("page.html"),
        audit=audit,
        classes=CLASSES,
        reward_columns=REWARD_COLUMNS,
        reward_cells=reward_cells,
        figures_sentence=figures_sentence,
        position=position_of,
        largest_advantage=largest or 1,
    )
