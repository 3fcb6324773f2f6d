"""Recording some steps of a real run, for `grpo-audit` to judge."""

from collections.abc import Iterable
from os import PathLike
from typing import Any

WEIGHTS_BYTES, SAMPLE_BYTES = 2 << 30, 256 << 20


def record(
    trainer: Any,
    folder: str | PathLike[str],
    steps: Iterable[int] = range(1, 5),
    *,
    copy_base: bool = False,
    try_answers: bool = True,
    weights_bytes: int = WEIGHTS_BYTES,
    sample_bytes: int = SAMPLE_BYTES,
) -> None:
    """Have `trainer` write a trace of these steps, which count from 1. Call it before `train`, on every process.

    `copy_base` keeps the frozen weights, for a model that was changed after it was loaded. `try_answers` calls each
    reward once more, in a forked process, on the dataset's own answers. The trainable weights are kept whole up to
    `weights_bytes`. Gradients and the optimizer's state are kept for a seeded sample of them, of up to `sample_bytes`.
    """
    from .recorder import Keeping, Recorder  # torch is not imported with the package.

    Recorder(trainer, folder, steps, Keeping(copy_base, try_answers, weights_bytes, sample_bytes))
