"""Rewards that many runs need.

Those that compare take the right answer from the column `answer`, or else from verl's `reward_model.ground_truth`.
"""

import re
import warnings
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import partial
from typing import Any

from .turns import END_THINK, THINK, TURNS_KEYWORD, AssistantTurn, has_think_tag, turns_of
from .turns import text_of as text_of

THINKS_THEN_ANSWERS = re.compile(r"\s*<think>(?:(?!</?think>).)*</think>(?:(?!</?think>).)*", re.DOTALL)
TAGGED_ANSWER = re.compile(r".*<answer>(.*?)</answer>", re.DOTALL)  # The last one
ANSWER_OPENERS = re.compile(r"(<answer>|\\boxed\{|\\[(\[]|\s)*\Z")
REASONING_FIELDS = ("reasoning_content", "thinking")
ANSWER_IN_PREFILL = (
    "A prefill already holds the right answer, so only what the model adds to it is graded. If that turn is the "
    "answer, move it out of the prompt."
)
UNOPENED = (
    f"think_format gives 0 to a reply with {END_THINK} and no {THINK}. If the prompt opens the tag, pass on the "
    f"keyword `{TURNS_KEYWORD}`, as think_format(completions, **kwargs) does."
)


def answers_in(right: Any) -> list[str]:
    """A list holds several that are right. A float is written out, so 7.0 is 7 and 1e-05 is 0.00001."""
    right = right.tolist() if hasattr(right, "tolist") else right  # pandas reads a list as an array.
    several = right if isinstance(right, list | tuple) else [right]
    texts = (format(Decimal(repr(each)).normalize(), "f") if isinstance(each, float) else each for each in several)
    return [text for each in texts if each is not None and (text := str(each).strip())]


def ground_truth_in(reward_model: Any) -> Any:
    """Of one row in verl's layout. Its question-answering sets hold several answers, as `{"target": [...]}`."""
    if reward_model is None:
        return None
    if not isinstance(reward_model, Mapping) or "ground_truth" not in reward_model:
        raise ValueError(f"A row has no answer, and its reward_model has no ground_truth: {reward_model!r:.80}")
    truth = reward_model["ground_truth"]
    if isinstance(truth, Mapping) and "target" not in truth:
        raise ValueError(f"reward_model.ground_truth must be an answer or a list of them, not {truth!r:.80}")
    return truth["target"] if isinstance(truth, Mapping) else truth


def right_answers(answer: list[Any] | None, reward_model: list[Any] | None) -> list[list[str]]:
    """For each row, from the two columns that may hold them."""
    if answer is None:
        if reward_model is None:
            raise ValueError("The dataset needs the column 'answer', or verl's 'reward_model' with a ground_truth")
        answer = [None] * len(reward_model)
    elif reward_model is not None:  # Beside `answer`, a column of that name need not be verl's.
        reward_model = [each if isinstance(each, Mapping) and "ground_truth" in each else None for each in reward_model]
    pairs = zip(answer, reward_model or [None] * len(answer), strict=True)
    return [answers_in(own) or answers_in(ground_truth_in(verls)) for own, verls in pairs]


def answer_to_grade(turn: AssistantTurn, is_right: Callable[[str], Any]) -> tuple[str, str]:
    """Its two parts. Of a prefill that is right by itself, only the opening of an answer at its end is kept."""
    prefill, generated = turn.answer_parts()
    if prefill.strip() and is_right(prefill):
        warnings.warn(ANSWER_IN_PREFILL, stacklevel=1)
        prefill = prefill.removeprefix(ANSWER_OPENERS.sub("", prefill))
    return prefill, generated


def exact_match(
    completions: list[Any],
    answer: list[Any] | None = None,
    reward_model: list[Any] | None = None,
    assistant_turns: Any = None,
    **_: Any,
) -> list[float | None]:
    """1 if the completion, or what follows its reasoning, is the answer once stripped. None where there is none.

    It may be so with its prefill, as "4" and "2" make 42, or without, as after "Answer:".
    """

    def matches(turn: AssistantTurn, right: list[str]) -> bool:
        prefill, generated = answer_to_grade(turn, lambda text: text.strip() in right)
        texts = [prefill + generated, "" if turn.prefill else turn.generated]
        if not re.fullmatch(r"[\w-]\w", prefill[-1:] + generated[:1]):  # Or it is only the end of a word or number.
            texts.append(generated)
        return any(text.strip() in right for text in texts)

    pairs = zip(turns_of(completions, assistant_turns), right_answers(answer, reward_model), strict=True)
    return [float(matches(turn, right)) if right else None for turn, right in pairs]


def think_format(completions: list[Any], assistant_turns: Any = None, **_: Any) -> list[float]:
    """1 for one <think>...</think> at the start, and something after it. The prompt may have opened the tag."""

    def thinks_first(completion: Any, text: str) -> bool:
        if has_think_tag(text) or isinstance(completion, str):
            return bool(THINKS_THEN_ANSWERS.fullmatch(text))
        # A response template has read the model's own markers.
        return any(completion[-1].get(field) for field in REASONING_FIELDS)

    turns = turns_of(completions, assistant_turns)
    if assistant_turns is None and any(END_THINK in turn.text and THINK not in turn.text for turn in turns):
        warnings.warn(UNOPENED, stacklevel=1)
    return [
        float(thinks_first(completion, turn.text) and bool(turn.answer_parts()[1].strip()))
        for completion, turn in zip(completions, turns, strict=True)
    ]


def length_penalty(limit: int, margin: int | None = None) -> Callable[..., list[float]]:
    """DAPO's (arXiv:2503.14476): 0 up to `margin` tokens short of `limit`, and then falling to -1 at the limit."""
    room = margin or max(limit // 4, 1)

    def length(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [max(min((limit - room - len(ids)) / room, 0), -1) for ids in completion_ids]

    return length


def math_answer(
    completions: list[Any],
    answer: list[Any] | None = None,
    reward_model: list[Any] | None = None,
    assistant_turns: Any = None,
    **_: Any,
) -> list[float | None]:
    """1 if math-verify finds the final answers equal, as 1/2 and 0.5 are. None where it cannot read the right one.

    Of a reply, only what follows the reasoning is read, or what is in <answer> tags there. Of an answer in GSM8K's
    form, only what follows "####" is.
    """
    from math_verify import parse, verify

    def is_right(right: str, text: str) -> bool | None:
        right, found = right.rpartition("####")[2].strip(), parse(text)
        if re.fullmatch(r"[^\W\d_]{2,}( [^\W\d_]+)*", right):  # As maths, "no" would be n times o, and equal "on".
            given = found[-1] if found and isinstance(found[-1], str) else text
            return re.sub(r"\\text\w*|[{}.]", "", given).strip().casefold() == right.casefold()
        expected = parse(right if "$" in right or "\\boxed" in right else f"${right}$")
        return verify(expected, found) if expected else None

    def grade(right: list[str], text: str) -> float | None:
        text = tagged[1] if (tagged := TAGGED_ANSWER.match(text)) else text
        verdicts = {is_right(each, text) for each in right} - {None}
        return float(any(verdicts)) if verdicts else None

    pairs = zip(turns_of(completions, assistant_turns), right_answers(answer, reward_model), strict=True)
    return [grade(right, "".join(answer_to_grade(turn, partial(grade, right)))) for turn, right in pairs]
