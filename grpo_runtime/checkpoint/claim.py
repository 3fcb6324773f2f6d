"""One run to an output folder: a lock while it trains, and a check before it saves its model."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout

LOCK_FILE = ".run.lock"
WRITER_FILE = ".run.id"  # Of the last run that saved a model in the folder


def lock(folder: Path, stack: ExitStack, seconds: float = 0) -> None:
    """Until `stack` is closed."""
    try:
        # A soft lock would outlive a killed run, and refuse its resume.
        stack.enter_context(FileLock(folder / LOCK_FILE, timeout=seconds, fallback_to_soft=False))
    except Timeout:
        raise FileExistsError(f"Another run is training in {folder} now. Give another output_dir.") from None
    except OSError:  # Some network file systems have no locks.
        pass


def check_idle(folder: Path) -> None:
    if (folder / LOCK_FILE).exists():
        with ExitStack() as stack:
            lock(folder, stack, seconds=2)  # The other ranks of this run may be making the same check.


def last_writer(folder: Path) -> str | None:
    with suppress(OSError):
        return (folder / WRITER_FILE).read_text()
    return None


@dataclass
class FolderClaim:
    """Rank 0's. A run that writes nothing as it trains takes no lock, so that any number may name the same folder."""

    run_id: str = field(default_factory=lambda: uuid4().hex)
    folder: Path | None = None  # Once the run has begun
    writer_at_start: str | None = None
    is_locked: bool = False

    def begin(self, folder: Path) -> None:
        if self.folder != folder.resolve():
            self.folder, self.writer_at_start = folder.resolve(), last_writer(folder)

    @contextmanager
    def locked(self, folder: Path) -> Iterator[None]:
        """It may be nested."""
        with ExitStack() as stack:
            if not self.is_locked:
                lock(folder, stack)
                self.is_locked = True
                stack.callback(setattr, self, "is_locked", False)
            yield

    @contextmanager
    def saving_model(self, folder: Path) -> Iterator[Path]:
        """Gives where to save it: `folder`, unless that is this run's output and another has taken it since."""
        if folder.resolve() != self.folder:
            yield folder
            return
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(self.locked(folder))
                is_free = last_writer(folder) in (None, self.writer_at_start, self.run_id)
            except FileExistsError:
                is_free = False
            if is_free:
                (folder / WRITER_FILE).write_text(self.run_id)
                yield folder
                return
        yield (aside := Path(tempfile.mkdtemp(prefix="displaced-", dir=folder)))
        raise FileExistsError(f"Another run has taken {folder}, so this run's model is in {aside} instead.")
