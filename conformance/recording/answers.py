"""Trying the dataset's own answers on the rewards, in a forked process, so that the run cannot tell."""

import math
import multiprocessing
import os
import re
import stat
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from grpo_runtime.rewards.answers import final_answer, own_answer
from grpo_runtime.rewards.calls import Call, Loop, call_and_wait, takes_keyword
from grpo_runtime.rewards.turns import TURNS_KEYWORD, AssistantTurn

from ..trace.format import AnswerTrial
from .notes import RewardCall, lists_in

PROMPTS, SECONDS = 2, 30
# A reward may want its answer in any of these.
FORMS = (
    "{}",
    "The answer is {}.",
    "#### {}",
    "$\\boxed{{{}}}$",
    "<answer>{}</answer>",
    "<think>\nSo.\n</think>\n\n$\\boxed{{{}}}$",
    "<think>\nSo.\n</think>\n<answer>\n{}\n</answer>",
    "<reasoning>\nSo.\n</reasoning>\n<answer>\n{}\n</answer>\n",
)


def try_answers(calls: Mapping[str, RewardCall], tokenizer: Any) -> dict[str, list[AnswerTrial]]:
    """A reward that raises or takes too long is left out."""
    trials = {}
    for name, (func, arguments) in calls.items():
        if cases := cases_for(arguments):
            texts = [text for _, right, wrong in cases for text in (right, wrong)]
            rows = [row for row, _, _ in cases for _ in range(2)]
            values = in_a_fork(func, arguments_for(arguments, rows, texts, tokenizer))
            if len(values) == len(texts):
                triples = zip(texts[::2], values[::2], values[1::2], strict=True)
                trials[name] = [
                    AnswerTrial(completion=text, right=right, wrong=wrong) for text, right, wrong in triples
                ]
    return trials


def cases_for(arguments: Mapping[str, Any]) -> list[tuple[int, str, str]]:
    """The index of a row, its answer in some form, and a wrong one in the same."""
    lists, rows = lists_in(arguments), dict[str, int]()
    for index in range(len(arguments["completions"])):
        if answer := own_answer({name: values[index] for name, values in lists.items()}):
            rows.setdefault(answer, index)
    cases = []
    for answer, index in list(rows.items())[:PROMPTS]:
        final = final_answer(answer)
        wrong = re.sub(r"\d", lambda digit: str(int(digit[0]) % 9 + 1), final) if re.search(r"\d", final) else "none"
        cases += [(index, answer, answer.replace(final, wrong))] * (answer != final)
        cases += [(index, form.format(final), form.format(wrong)) for form in FORMS]
    return cases


def arguments_for(arguments: Mapping[str, Any], rows: list[int], texts: list[str], tokenizer: Any) -> dict[str, Any]:
    lists = {name: [values[row] for row in rows] for name, values in lists_in(arguments).items()}
    is_chat = not isinstance(arguments["completions"][0], str)
    lists["completions"] = [[{"role": "assistant", "content": text}] if is_chat else text for text in texts]
    lists["completion_ids"] = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    if TURNS_KEYWORD in lists:
        lists[TURNS_KEYWORD] = [AssistantTurn("", text, text) for text in texts]
    return {**arguments, **lists}


def in_a_fork(func: Any, arguments: dict[str, Any]) -> list[float | None]:
    if "fork" not in multiprocessing.get_all_start_methods() or multiprocessing.current_process().daemon:
        return []
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=score, args=(func, arguments, sender))
    with receiver, sender:
        process.start()
        sender.close()
        try:
            return receiver.recv() if receiver.poll(SECONDS) else []
        except EOFError:
            return []
        finally:
            process.kill()
            process.join()


def score(func: Any, arguments: dict[str, Any], sender: Connection) -> None:
    disconnect(keep=sender.fileno())
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    with suppress(BaseException):
        takes_logs = takes_keyword(func, "log_metric", by_name=False)
        called = func if takes_logs else lambda log_metric, log_extra, **given: func(**given)
        values = call_and_wait(called, Loop(), Call(arguments)).result
        sender.send([None if value is None or math.isnan(value) else float(value) for value in values])


def disconnect(keep: int) -> None:
    """From the terminal and the run's sockets and pipes. A word on a connection that a reward holds would break it."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(path.name) for path in Path("/dev/fd").iterdir()} - {keep, nowhere}:
        with suppress(OSError):
            mode = os.fstat(descriptor).st_mode
            if descriptor <= 2 or stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode):
                os.dup2(nowhere, descriptor)
