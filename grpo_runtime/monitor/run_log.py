"""What a run leaves in its folder for people: its metrics, samples of its completions, and a plot."""

import json
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..options import Options

LOG, COMPLETIONS, PLOT = "log.jsonl", "completions.jsonl", "training.png"
PLOTTED = {
    "reward": "Reward",
    "completions/mean_length": "Completion length",
    "completions/clipped_ratio": "Truncated completions",
    "frac_reward_zero_std": "Groups of equal rewards",
    "entropy": "Entropy",
    "kl": "KL",
}
FRACTIONS = ("completions/clipped_ratio", "frac_reward_zero_std")
PANELS_IN_A_ROW = 3


@dataclass
class RunLog:
    config: Options
    state: Any
    is_rank_zero: bool
    is_open: bool = False
    was_open: bool = False
    latest_sample: dict[str, Any] | None = None

    @contextmanager
    def open(self) -> Iterator[None]:
        """It stays open afterwards, for an evaluation."""
        wanted = self.config.save_strategy != "no" if self.config.save_logs is None else self.config.save_logs
        self.is_open = self.is_rank_zero and wanted
        try:
            if self.is_open and not self.was_open:
                with self.forgiving():
                    self.begin()
            yield
        finally:
            if self.is_open and self.state.log_history and find_spec("matplotlib"):
                with self.forgiving():
                    plot(self.state.log_history, self.path(PLOT))

    def begin(self) -> None:
        """An earlier log may hold steps that were never saved. It is moved aside, unless it is this run's so far."""
        self.was_open, history = True, lines_of(self.state.log_history)
        self.path(LOG).parent.mkdir(parents=True, exist_ok=True)
        old = self.path(LOG).read_text(errors="replace") if self.path(LOG).exists() else history
        if old != history and not (history and old.startswith(history) and '"loss"' not in old[len(history) :]):
            number = 1 + len(list(self.path(LOG).parent.glob("log.*.jsonl")))
            for path in filter(Path.exists, map(self.path, (LOG, COMPLETIONS))):
                path.rename(path.with_suffix(f".{number}.jsonl"))
        self.path(LOG).write_text(history)

    def add(self, entry: dict[str, float], scored: list[dict[str, Any]]) -> None:
        """`scored` holds the completions since the last entry. Without `log_completions`, one group is kept."""
        self.latest_sample = scored[0] if scored else self.latest_sample
        if self.is_rank_zero and self.config.log_completions:
            for each in scored[: self.config.num_completions_to_print]:
                # As reprs, so that a model's control characters do not reach the terminal
                print(f"Prompt: {each['prompt']!r}\nCompletion: {each['completion']!r}\nRewards: {each['rewards']}\n")
        if self.is_open:
            kept = scored if self.config.log_completions else scored[: self.config.num_generations]
            mark = {"step": entry["step"], "evaluation": "loss" not in entry}
            with self.forgiving():
                for name, entries in {LOG: [entry], COMPLETIONS: [mark | e for e in kept]}.items():
                    with self.path(name).open("a") as file:
                        file.write(lines_of(entries))

    def path(self, name: str) -> Path:
        return Path(self.config.output_dir, name)

    @contextmanager
    def forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            warnings.warn(f"The log in {self.config.output_dir} could not be written: {error}", stacklevel=1)


def lines_of(entries: list[dict[str, Any]]) -> str:
    def plain(value: Any) -> Any:
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return "".join(json.dumps({name: plain(v) for name, v in entry.items()}, default=str) + "\n" for entry in entries)


def plot(history: list[dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    names = [name for name in PLOTTED if any(name in entry or f"eval_{name}" in entry for entry in history)]
    rows = [names[start : start + PANELS_IN_A_ROW] for start in range(0, len(names), PANELS_IN_A_ROW)]
    if not rows:
        return
    figure = Figure(figsize=(11, 3 * len(rows)), layout="constrained")
    for part, row in zip(figure.subfigures(len(rows), squeeze=False).flat, rows, strict=True):
        for axes, name in zip(part.subplots(1, len(row), squeeze=False).flat, row, strict=True):
            axes.set(title=PLOTTED[name], xlabel="Step")
            for key, label, style in ((name, "Training", ".-"), (f"eval_{name}", "Evaluation", "o--")):
                if points := [(entry["step"], entry[key]) for entry in history if key in entry]:
                    axes.plot(*zip(*points, strict=True), style, label=label, markersize=3)
            axes.locator_params(axis="x", integer=True)
            if name in FRACTIONS:
                axes.set_ylim(-0.05, 1.05)
            if len(axes.lines) > 1:
                axes.legend()
    figure.savefig(path, dpi=110)
