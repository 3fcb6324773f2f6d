"""Running a trainer from the command line: showing its progress, and saving its model however it ends."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from grpo_runtime.terminal import printable

EXCERPT = 150
SELF_EXPLAINING = {
    "RewardError",
    "ToolError",
    "FloatingPointError",
    "RankError",
    "EngineError",
    "CheckpointError",
    "FileExistsError",
}


def complain(*parts: object) -> None:
    """A message may quote a prompt, a completion or a file, and their escape codes must not drive the terminal."""
    print(printable(" ".join(["grpo-train:", *map(str, parts)])), file=sys.stderr)


def format_warning(message: Warning | str, *_: Any, **__: Any) -> str:
    return printable(f"grpo-train: warning: {message}\n")


def train_reference(trainer: Any) -> None:
    from grpo_runtime.monitor.progress import Progress

    if not trainer.ranks.is_rank_zero:
        trainer.train()
        return
    progress, first_step, closing = Progress(trainer.state), trainer.state.global_step + 1, ExitStack()

    @cache
    def board() -> Any:
        """Opened once the run holds its folder, since opening purges the later steps of whatever run is there."""
        from torch.utils.tensorboard import SummaryWriter

        return closing.enter_context(SummaryWriter(str(Path(trainer.args.output_dir, "runs")), purge_step=first_step))

    def show(metrics: dict[str, float]) -> None:
        progress.step(metrics)
        for name in metrics.keys() - {"step"} if find_spec("tensorboard") else ():
            board().add_scalar(f"train/{name}", metrics[name], metrics["step"])

    with closing:
        closing.callback(progress.close)
        trainer.train(show)


def train_and_save(trainer: Any, is_reference: bool) -> int:
    """After an error, Ctrl-C or a scheduler's SIGTERM too, the steps that were taken are saved."""
    status, start = 0, trainer.state.global_step
    try:
        train_reference(trainer) if is_reference else trainer.train()
    except KeyboardInterrupt as error:
        complain("interrupted.", *getattr(error, "__notes__", ()))
        status = 130
    except Exception as error:
        if error.__cause__ or not {cls.__name__ for cls in type(error).__mro__} & SELF_EXPLAINING:
            sys.stderr.write(printable("".join(traceback.format_exception(error.__cause__ or error))))
        complain(error, *getattr(error, "__notes__", ()))
        status = 1
        if isinstance(error, OSError):  # A model that is half written would hide that the disk is full.
            return status
    if trainer.state.global_step > (start if status else 0) and not trainer.checkpoints.is_updating:
        try:
            save(trainer, after_error=status == 1)
        except Exception as error:
            complain("the model was not saved.", error)
            status = status or 1
    return status


def save(trainer: Any, after_error: bool) -> None:
    together, checkpoints = getattr(trainer.ranks, "together", None), trainer.checkpoints
    if after_error and not together and not trainer.ranks.is_single_process:
        raise RuntimeError("The reference cannot tell whether its other ranks are still there.")
    # The launcher would stop rank 0 once another had ended.
    with together("save_model") if together else nullcontext():
        if not after_error and trainer.args.save_strategy != "no" and checkpoints.folder() not in checkpoints.written:
            trainer.save_checkpoint()
        trainer.save_model()
        if trainer.ranks.is_rank_zero:
            print(printable("\n".join(summary(trainer))))


def summary(trainer: Any) -> Iterator[str]:
    from grpo_runtime.data import text_of
    from grpo_runtime.monitor.run_log import PLOT
    from grpo_runtime.monitor.summary import before_and_after

    step = trainer.checkpoints.restored_step or trainer.state.global_step
    for change in before_and_after(trainer.state.log_history, step):
        yield f"{change.title}: {change.before:.3g} -> {change.after:.3g}"
    if sample := trainer.checkpoints.run_log.latest_sample:
        prompt = sample["prompt"] if isinstance(sample["prompt"], str) else text_of(sample["prompt"][-1]["content"])
        yield f"A prompt:       {excerpt(prompt)}"
        yield f"Its completion: {excerpt(sample['completion'])}"
        yield f"Its rewards:    {', '.join(f'{name} {value}' for name, value in sample['rewards'].items())}"
    folder, what = Path(trainer.args.output_dir), "adapter" if hasattr(trainer.model, "peft_config") else "model"
    yield f"Saved the {what} after step {step}, and the log, in {folder}"
    if (folder / PLOT).exists():
        yield f"The plot is {folder / PLOT}"


def excerpt(text: str) -> str:
    """An answer is usually at the end."""
    return repr(text) if len(text) <= 2 * EXCERPT else f"{text[:EXCERPT]!r} ... {text[-EXCERPT:]!r}"
