"""The work that every side is given. Lengths are fixed beforehand, so that all sample and train the same tokens."""

import random
from dataclasses import dataclass, field, replace
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP = 8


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
    def completion_lengths(self) -> list[int]:
        """Evenly spread from the shortest to the longest, in a seeded order."""
        count, shortest = GROUP * len(self.prompt_lengths), self.shortest or self.longest
        lengths = [shortest + (self.longest - shortest) * index // (count - 1) for index in range(count)]
        return random.Random(0).sample(lengths, count)

    def rows(self, tokenizer: Any, rollouts: int) -> list[dict[str, str]]:
        words = [tokenizer.decode([index]) for index in range(300, 3000)]
        words = [word for word in words if word.startswith(" ") and word[1:].isalpha()]
        if not words:
            raise SystemExit("Prompts of exact lengths need a tokenizer whose tokens are words with a leading space.")
        lengths = enumerate(self.prompt_lengths * rollouts)
        return [{"prompt": "".join(random.Random(row).choices(words, k=length))} for row, length in lengths]

    def config(self, rollouts: int, bf16: bool) -> dict[str, Any]:
        """Under the names that all sides share."""
        return self.options | {
            "num_generations": GROUP,
            "per_device_train_batch_size": GROUP,
            "gradient_accumulation_steps": len(self.prompt_lengths),
            "max_completion_length": self.longest,
            "max_steps": rollouts * self.updates,
            "shuffle_dataset": False,
            "learning_rate": 1e-5,
            "bf16": bf16,
        }

    def with_kl(self) -> "Work":
        return replace(self, title=f"{self.title}, KL, 2 iterations", options={"beta": 0.04, "num_iterations": 2})


LONG_PROMPTS = Work("256 + 32 tokens", (256,), 32)
UNEVEN = Work("60 to 160 + up to 128 tokens", (60, 160, 93, 127), 128, shortest=16)
WORKS = {
    "long-prompts": LONG_PROMPTS,
    "uneven": UNEVEN,
    "long-completions": Work("32 + 256 tokens", (32,), 256),
    "long-prompts-kl": LONG_PROMPTS.with_kl(),
    "uneven-kl": UNEVEN.with_kl(),
}
