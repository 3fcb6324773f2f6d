"""When a run is saved: by the clock, on a signal, and before an error ends it."""

import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..monitor.health import SkippedSteps
from ..monitor.run_log import RunLog
from ..options import Options
from ..vllm.client import EngineError
from .claim import FolderClaim
from .folders import CheckpointError, OnRankZero, check_no_model, checkpoints_in, set_aside_after, write_checkpoint
from .format import random_state, set_random_state

# These are raised on every rank at the same point, so the ranks can still save together.
SHARED_ERRORS = (EngineError, FloatingPointError, KeyboardInterrupt)


@dataclass
class CheckpointManager:
    config: Options
    state: Any  # transformers' TrainerState
    write: Callable[[Path], None]  # A checkpoint's files. Every rank calls it.
    on_rank_zero: OnRankZero
    all_gather: Callable[[Any], list[Any]]
    is_rank_zero: bool
    is_single_process: bool
    written: list[Path] = field(default_factory=list)  # By this run, oldest first
    owns_folder: bool = False
    is_updating: bool = False  # From the optimizer's step until all that depends on it is counted
    is_saving: bool = False
    was_signalled: bool = False
    has_failed: bool = False
    skips: SkippedSteps = field(default_factory=SkippedSteps)
    restored_step: int | None = None  # The earlier step whose weights the model holds, as the best

    def __post_init__(self) -> None:
        self.run_log = RunLog(self.config, self.state, self.is_rank_zero)
        self.saved_at, self.claim = time.monotonic(), FolderClaim()
        self.was_resumed = False  # In this folder, where later checkpoints may be its own

    def save(self) -> Path:
        if self.owns_folder and self.config.save_strategy == "no":  # Asked for by hand, in a folder that may be shared
            self.on_rank_zero(self.check_not_anothers)
        folder, self.is_saving = self.folder(), True
        try:
            write_checkpoint(folder, self.write, self.on_rank_zero)
        finally:
            self.is_saving = False
        self.written, self.saved_at = [*(each for each in self.written if each != folder), folder], time.monotonic()
        is_healthy = not self.has_failed and not self.skips.in_a_row  # Or the older ones may be the only good ones
        spare = [each for each in self.written[:-1] if each != self.best()]
        while is_healthy and spare and len(self.written) > (self.config.save_total_limit or len(self.written)):
            self.written.remove(oldest := spare.pop(0))
            if self.is_rank_zero:
                shutil.rmtree(oldest, ignore_errors=True)
        return folder

    def check_not_anothers(self) -> None:
        if (folder := self.folder()).exists() and folder not in self.written and not self.was_resumed:
            raise CheckpointError(f"Another run has written {folder}. Set another output_dir, and save again.")

    def folder(self) -> Path:
        return Path(self.config.output_dir, f"checkpoint-{self.state.global_step}")

    def best(self) -> Path | None:
        """That of the best evaluation, which is kept whatever `save_total_limit` says."""
        step = getattr(self.state, "best_global_step", None)
        return Path(self.config.output_dir, f"checkpoint-{step}") if step else None

    def is_due(self) -> bool:
        """By rank 0's clock."""
        if self.config.save_strategy == "no" or not self.config.save_minutes:
            return False
        return self.all_gather(time.monotonic() - self.saved_at >= 60 * self.config.save_minutes)[0]

    def resumed_from(self, folder: Path) -> None:
        output_dir, self.restored_step = Path(self.config.output_dir).resolve(), None
        if output_dir in (folder.resolve(), folder.resolve().parent):
            found = checkpoints_in(self.config.output_dir)
            self.written = [path for step, path in found.items() if step <= self.state.global_step]
            self.owns_folder = self.was_resumed = True

    @contextmanager
    def running(self, save: Callable[[], Path], skips: SkippedSteps) -> Iterator[None]:
        """Around a run. Whatever ends it early, it is saved by `save` if its state is consistent."""
        with ExitStack() as stack:
            self.on_rank_zero(lambda: self.claim_folder(stack))
            self.owns_folder, self.has_failed, self.skips, self.saved_at = True, False, skips, time.monotonic()
            stack.enter_context(self.signals_caught())
            stack.enter_context(self.run_log.open())
            try:
                yield
            except BaseException as error:
                self.has_failed = not isinstance(error, KeyboardInterrupt)
                if self.can_save_after(error):
                    try:
                        error.add_note(self.note_on(self.folder() if self.folder() in self.written else save(), error))
                    except CheckpointError as failure:
                        error.add_note(str(failure))
                raise

    @contextmanager
    def saving_if_vllm_fails(self, save: Callable[[], Path]) -> Iterator[None]:
        """Whatever `save_strategy` says: the fault is the server's, and the run can go on once that is mended."""
        try:
            yield
        except EngineError as error:
            if not self.state.global_step:
                raise
            raise EngineError(f"{error}\nThe run is saved in {save()}.") from None

    def note_on(self, folder: Path, error: BaseException) -> str:
        if getattr(self.config, "save_only_model", False):
            return f"The model is saved in {folder}, but with save_only_model the run cannot go on from there."
        if not isinstance(error, FloatingPointError):
            return f"The run is saved in {folder}."
        last_taken = self.state.global_step - self.skips.in_a_row
        earlier = [path for step, path in checkpoints_in(folder.parent).items() if step < last_taken]
        advice = f"go on from {earlier[-1]}" if earlier else "start again"
        return f"The run is saved in {folder}. If step {last_taken} has spoilt its weights, {advice}."

    def can_save_after(self, error: BaseException) -> bool:
        is_shared = (
            self.is_single_process or isinstance(error, SHARED_ERRORS) or getattr(error, "is_on_every_rank", False)
        )
        is_wanted = self.config.save_strategy != "no" and not isinstance(error, CheckpointError | EngineError)
        return is_shared and is_wanted and self.state.global_step > 0 and not self.is_updating

    def claim_folder(self, stack: ExitStack) -> None:
        folder, saves = Path(self.config.output_dir), self.config.save_strategy != "no"
        if not self.owns_folder:
            check_no_model(folder)
        if saves:
            folder.mkdir(parents=True, exist_ok=True)  # Fail now if it cannot be made.
        if saves or self.config.save_logs:
            stack.enter_context(self.claim.locked(folder))
        self.claim.begin(folder)
        if saves:
            set_aside_after(self.state.global_step, folder)

    @contextmanager
    def stepping(self, *rewinds: Callable[[], None]) -> Iterator[None]:
        """A step that fails before it changes the weights is taken back, so that what it has used is used again."""
        before = random_state()
        try:
            yield
        except BaseException as error:
            self.is_updating &= not isinstance(error, FloatingPointError)
            if not self.is_updating:
                for rewind in rewinds:
                    rewind()
                set_random_state(before)
            raise
        self.is_updating = False

    @contextmanager
    def signals_caught(self) -> Iterator[None]:
        """One process stops at once. Several finish their step, since one that is in a collective would not notice."""

        def stop(*_: Any) -> None:
            self.was_signalled = True
            if self.is_single_process and not self.is_updating and not self.is_saving:
                raise KeyboardInterrupt

        self.was_signalled, before = False, {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):  # A script's own stays.
                    before[number] = signal.signal(number, stop)
        try:
            yield
        finally:
            for number, handler in before.items():
                with suppress(ValueError):
                    signal.signal(number, handler)
            self.was_signalled = False  # Or it would stop an evaluation after the run.

    def stop_if_signalled(self) -> None:
        if any(self.all_gather(self.was_signalled)):
            raise KeyboardInterrupt

    def stop_if_job_signalled(self) -> None:
        """Before rewards are used. A signal to the whole job also ends their subprocesses, so they may be fallbacks."""
        signalled = self.all_gather(self.was_signalled)
        if sum(signalled) >= min(len(signalled), 2):
            raise KeyboardInterrupt
