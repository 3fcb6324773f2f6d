"""What the subjects of other people's trainers share."""

import json
import socket
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from os import environ
from pathlib import Path
from typing import Any, ClassVar
from unittest.mock import patch

import torch.distributed as dist

from scenarios.kinds import Run
from scenarios.vocabulary import EOS

from ...api.declaration import merged
from ...api.job import Job
from ...api.known_failures import Known, shipped_failures
from ...api.results import CannotRun
from ...api.versions import DISTRIBUTIONS, TITLES, installed_version
from ...fixtures.folders import new_folder

TESTED = {"verl": "0.9.1", "swift": "4.6.0", "openrlhf": "0.11.2", "unsloth": "2026.10.9", "tunix": "0.1.7"}


class Finished(BaseException):
    """Ends a loop that has no limit on its steps. A trainer's `except Exception` lets it through."""


class Peer:
    family: ClassVar[str]
    replaced: ClassVar[Mapping[str, str]]
    declared: ClassVar[dict[str, Any]]
    stock_classes: ClassVar[Sequence[type]]  # Those that a subclass may take the place of. The first is the trainer.

    def __init__(self, trainer_class: Any = None) -> None:
        self.trainer_class = trainer_class or self.stock_classes[0]
        bases = [each for each in self.stock_classes if issubclass(self.trainer_class, each)]
        if not bases:
            names = " or ".join(each.__name__ for each in self.stock_classes)
            raise CannotRun(
                f"Of {TITLES[self.family]}'s classes, the suite drives only those that inherit from {names}."
            )
        self.stock_class = bases[0]

    @cached_property
    def conformance(self) -> dict[str, Any]:
        return merged(self.declared, self.trainer_class)

    @cached_property
    def inherited_failures(self) -> dict[str, Known]:
        return shipped_failures(self.family)

    @property
    def caveat(self) -> str:
        return untested(self.family)

    def train(self, job: Job) -> None:
        import datasets

        with ExitStack() as stack, suppress(Finished):
            stack.enter_context(patch.object(datasets.config, "HF_DATASETS_CACHE", new_folder()))
            self.run(job, stack)

    def run(self, job: Job, stack: ExitStack) -> None:
        raise NotImplementedError


def untested(family: str) -> str:
    found, title = installed_version(DISTRIBUTIONS[family]), TITLES[family]
    if found == TESTED[family]:
        return ""
    return (
        f"This subject was tested with {title} {TESTED[family]}, and not with {found or 'this copy'}. "
        "A crash may be in the suite's shims, and not in the trainer."
    )


def left_to_vllm(run: Run) -> str:
    """Why a trainer that samples only with vLLM, and calls one reward function, cannot make the run."""
    if run.live:
        return "It samples with vLLM, which is replaced."
    if {*run.model.stop_ids, *run.recording.stops} != {EOS}:
        return "Where a completion stops is up to vLLM, which is replaced."
    if run.model.adds_bos and not run.recording.is_chat:
        return "It leaves BOS to the prompt's template."
    if len(run.rewards) > 1 or {"sometimes", "seldom"} & set(run.rewards):
        return "It has one reward function, which must score every completion."
    return ""


def own_options(job: Job, translated: Collection[str]) -> dict[str, Any]:
    """Those that a subclass declares under the trainer's own names"""
    return {name: value for name, value in job.options.items() if name not in translated}


def steps_per_rollout(options: Mapping[str, Any]) -> float:
    accumulation = options.get("gradient_accumulation_steps", 1)
    return options.get("steps_per_generation", accumulation) / accumulation * options.get("num_iterations", 1)


def step_spans_rollouts(run: Run) -> str:
    if run.micro_batches_per_rollout % run.options["gradient_accumulation_steps"]:
        return "Each of its steps is within one pass over one rollout."
    return ""


def rewards_of(job: Job, function: Any, keys: Sequence[int], texts: Sequence[str], ids: Any) -> Any:
    """Call one of the job's rewards, which take TRL's arguments, on the texts that a trainer has decoded."""
    by_key = {row["key"]: row for row in [*job.rows, *(job.eval_rows or [])]}
    rows = [by_key[int(key)] for key in keys]
    columns = {"prompts" if name == "prompt" else name: [row[name] for row in rows] for name in rows[0]}
    completions = [
        text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": text}]
        for row, text in zip(rows, texts, strict=True)
    ]
    return function(completions=completions, completion_ids=ids, **columns)


def as_messages(prompt: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def saved_rows(rows: list[dict[str, Any]]) -> str:
    path: Path = new_folder() / "rows.jsonl"
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(path)


def load_tokenizers_as_saved(stack: ExitStack) -> None:
    """For Qwen2, AutoTokenizer rebuilds any tokenizer as BPE, and the suite's word-level one would lose its words."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    stack.enter_context(patch.object(AutoTokenizer, "from_pretrained", PreTrainedTokenizerFast.from_pretrained))


def join_process_group() -> None:
    """On gloo. One process needs no port."""
    if dist.is_initialized():
        return
    if int(environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group("gloo")
        return
    environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


class Swallowed(list[BaseException]):
    """What the suite's own functions raised inside a trainer that logs an error and goes on."""

    @contextmanager
    def noted(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.append(error)
            raise

    def raise_first(self, *_: Any, **__: Any) -> None:
        if self:
            raise self[0]
