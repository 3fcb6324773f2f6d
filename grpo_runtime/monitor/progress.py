"""A run's progress: a bar on a terminal, and a line for each step anywhere else."""

import sys
import time
from collections import deque
from typing import Any

from tqdm.auto import tqdm

SHOWN = ("reward", "kl", "completions/mean_length")
STEPS_IN_THE_RATE = 10


class Progress:
    def __init__(self, state: Any) -> None:
        self.state, self.latest = state, dict[str, float]()
        self.marks = deque([self.mark()], STEPS_IN_THE_RATE + 1)
        is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        self.bar = tqdm(total=state.max_steps, initial=state.global_step, dynamic_ncols=True) if is_watched else None
        self.is_warm = False

    def mark(self) -> tuple[float, int, int]:
        return time.perf_counter(), self.state.global_step, self.state.num_input_tokens_seen

    def step(self, metrics: dict[str, float]) -> None:
        self.latest |= {name.rpartition("/")[2]: metrics[name] for name in SHOWN if name in metrics}
        self.marks.append(self.mark())
        seconds, steps, tokens = (now - then for now, then in zip(self.marks[-1], self.marks[0], strict=True))
        if not self.is_warm:  # The first step may compile, and says little of the rest.
            self.marks.popleft()
            self.is_warm = True
        text = "  ".join(
            [*(f"{name} {value:.3g}" for name, value in self.latest.items()), f"{tokens / seconds:,.0f} tokens/s"]
        )
        if self.bar is not None:
            self.bar.set_postfix_str(text, refresh=False)
            self.bar.update(self.state.global_step - self.bar.n)
            return
        left = tqdm.format_interval((self.state.max_steps - self.state.global_step) * seconds / max(steps, 1))
        print(f"step {self.state.global_step}/{self.state.max_steps}  {text}  {left} left", flush=True)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
