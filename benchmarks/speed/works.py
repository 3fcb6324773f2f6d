"""The work that every side is given. Lengths are fixed beforehand, so that all sample and train the same tokens."""

import math
import random
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from runpy import run_path
from statistics import NormalDist
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP = 8

Turn = list[int | None]  # The tokens that are to be sampled. None is any but the stop token.


@dataclass(frozen=True)
class Plan:
    rows: list[dict[str, Any]]
    prompt_lengths: list[list[int]]  # In each rollout
    turns: list[list[Turn]]  # Of each completion
    completion_lengths: list[int]  # With any answers of tools
    shared_prefix: int = 0  # Of all the prompts


def words_of(tokenizer: Any) -> list[str]:
    words = [tokenizer.decode([index]) for index in range(300, 3000)]
    if words := [word for word in words if word.startswith(" ") and word[1:].isalpha()]:
        return words
    raise SystemExit("Prompts of exact lengths need a tokenizer whose tokens are words with a leading space.")


def shuffled(lengths: list[int]) -> list[int]:
    return random.Random(0).sample(lengths, len(lengths))


def evenly_spread(shortest: int, longest: int, count: int) -> list[int]:
    return shuffled([shortest + (longest - shortest) * index // (count - 1) for index in range(count)])


@dataclass(frozen=True)
class Work:
    title: str
    prompt_lengths: tuple[int, ...]  # Those of one rollout
    longest: int
    shortest: int | None = None  # If the completions are uneven
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def updates(self) -> int:
        return self.options.get("num_iterations", 1)

    @property
    def prompts(self) -> int:
        return len(self.prompt_lengths)

    def lengths(self) -> list[int]:
        return evenly_spread(self.shortest or self.longest, self.longest, GROUP * self.prompts)

    def reward(self, index: int) -> float:
        return index % GROUP / GROUP

    def rows(self, tokenizer: Any, rollouts: int) -> list[dict[str, Any]]:
        words, lengths = words_of(tokenizer), enumerate(self.prompt_lengths * rollouts)
        return [{"prompt": "".join(random.Random(row).choices(words, k=length))} for row, length in lengths]

    def trainer_arguments(self, tokenizer: Any) -> dict[str, Any]:
        return {}

    def turns(self, tokenizer: Any) -> tuple[list[list[Turn]], int]:
        """Those of each completion, and the tokens that tools add to one."""
        return [[[*[None] * (length - 1), tokenizer.eos_token_id]] for length in self.lengths()], 0

    def prompt_ids(self, tokenizer: Any, prompt: Any) -> list[int]:
        return tokenizer(prompt)["input_ids"]

    def plan(self, tokenizer: Any, rollouts: int) -> Plan:
        rows, (turns, answers) = self.rows(tokenizer, rollouts), self.turns(tokenizer)
        prompts = [self.prompt_ids(tokenizer, row["prompt"]) for row in rows]
        lengths, shared = (
            list(map(len, prompts)),
            next((n for n, each in enumerate(zip_longest(*prompts)) if len(set(each)) > 1), 0),
        )
        by_rollout = [lengths[start : start + self.prompts] for start in range(0, len(rows), self.prompts)]
        return Plan(rows, by_rollout, turns, [sum(map(len, each)) + answers for each in turns], shared)

    def config(self, rollouts: int, bf16: bool) -> dict[str, Any]:
        """Under the names that all sides share."""
        return self.options | {
            "num_generations": GROUP,
            "per_device_train_batch_size": GROUP,
            "gradient_accumulation_steps": self.prompts,
            "max_completion_length": self.longest,
            "max_steps": rollouts * self.updates,
            "shuffle_dataset": False,
            "learning_rate": 1e-5,
            "bf16": bf16,
        }

    def with_kl(self) -> "Work":
        return replace(self, title=f"{self.title}, KL, 2 iterations", options={"beta": 0.04, "num_iterations": 2})


SYSTEM_MESSAGE = (
    "You are a careful tutor who solves word problems in arithmetic. Read the whole problem before you begin. First "
    "work through it step by step between <think> and </think>: name each quantity, write each calculation on a line "
    "of its own, and check the result against what was asked. Then give the final answer between <answer> and "
    "</answer>, as a bare number with no unit, no comma and no other words."
)
MEDIAN_LENGTH, LOG_DEVIATION = 64, 0.8


@dataclass(frozen=True)
class Rlvr(Work):
    """Real questions behind one system message. Lengths are log-normal, and every other group has equal rewards."""

    questions: tuple[str, ...] = ()

    @property
    def prompts(self) -> int:
        return 4

    def lengths(self) -> list[int]:
        count, spread = GROUP * self.prompts, NormalDist(math.log(MEDIAN_LENGTH), LOG_DEVIATION)
        return shuffled([min(round(math.exp(spread.inv_cdf((n + 0.5) / count))), self.longest) for n in range(count)])

    def reward(self, index: int) -> float:
        return index % 2 * (index // GROUP % 2)

    def rows(self, tokenizer: Any, rollouts: int) -> list[dict[str, Any]]:
        if len(self.questions) < (count := self.prompts * rollouts):
            raise SystemExit(f"rlvr needs {count} questions for these rounds, and there are {len(self.questions)}.")
        chats = [
            [{"role": "system", "content": SYSTEM_MESSAGE}, {"role": "user", "content": question}]
            for question in self.questions[:count]
        ]
        texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
        return [{"prompt": text} for text in texts]


def with_its_data(work: Work, gsm8k: str | None) -> Work:
    from datasets import load_dataset

    if not isinstance(work, Rlvr):
        return work
    try:
        data = load_dataset("json", data_files=gsm8k) if gsm8k else load_dataset("openai/gsm8k", "main")
        return replace(work, questions=tuple(data["train"]["question"]))
    except Exception as error:  # datasets has many kinds.
        raise SystemExit(f"GSM8K could not be read for rlvr ({error}). Give --gsm8k, or choose --works.") from None


ANSWER = "That line was changed last spring. It is now answered by the front desk, on working days from nine to five."
TURNS, SHORTEST_TURN, LONGEST_TURN = 3, 8, 48


def lookup(name: str) -> str:
    """Look up a phone number.

    Args:
        name: Whose number it is.
    """
    return ANSWER


@dataclass(frozen=True)
class Episodes(Work):
    """Every turn but the last ends in a call of a tool, which answers at once."""

    def trainer_arguments(self, tokenizer: Any) -> dict[str, Any]:
        example = run_path(str(Path(__file__).parents[2] / "examples/phone_book.py"))
        tokenizer.chat_template, tokenizer.response_template = example["CHAT_TEMPLATE"], example["RESPONSE_TEMPLATE"]
        return {"tools": [lookup]}

    def rows(self, tokenizer: Any, rollouts: int) -> list[dict[str, Any]]:
        return [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in super().rows(tokenizer, rollouts)]

    def prompt_ids(self, tokenizer: Any, prompt: Any) -> list[int]:
        self.trainer_arguments(tokenizer)
        return tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)

    def turns(self, tokenizer: Any) -> tuple[list[list[Turn]], int]:
        words, count = words_of(tokenizer), GROUP * self.prompts
        lengths = iter(evenly_spread(SHORTEST_TURN, LONGEST_TURN, count * TURNS))

        def turn(ending: str) -> Turn:
            text = "".join(random.Random(length := next(lengths)).choices(words, k=length))
            return [*tokenizer(text + ending)["input_ids"], tokenizer.eos_token_id]

        answer = tokenizer(f"\n<|im_start|>tool\n{ANSWER}<|im_end|>\n<|im_start|>assistant\n")["input_ids"]
        turns = [[*(turn(".lookup(name=Zoe)") for _ in range(TURNS - 1)), turn(".")] for _ in range(count)]
        return turns, (TURNS - 1) * len(answer)


LONG_PROMPTS = Work("256 + 32 tokens", (256,), 32)
UNEVEN = Work("60 to 160 + up to 128 tokens", (60, 160, 93, 127), 128, shortest=16)
WORKS = {
    "long-prompts": LONG_PROMPTS,
    "uneven": UNEVEN,
    "long-completions": Work("32 + 256 tokens", (32,), 256),
    "rlvr": Rlvr("GSM8K behind a system message + up to 256 tokens", (), 256),
    "episodes": Episodes("96 and 128 + three turns with a tool", (96, 128), 256),
    "long-prompts-kl": LONG_PROMPTS.with_kl(),
    "uneven-kl": UNEVEN.with_kl(),
}
