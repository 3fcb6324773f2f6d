"""Uploading to the Hugging Face Hub, with the meanings that transformers gives to the `hub_*` options.

Everything is on disk before it is sent. So a failed upload is a warning, unless the script has asked for that one.
"""

import shutil
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, HfApi
from transformers import TrainerCallback, TrainerControl, TrainerState

from ..options import NeuronOptions

# Other saves and working files. The completions quote the dataset, and the server's log has paths.
STAYS_HERE = ("checkpoint-*", "*-checkpoint-*", "left-at-step-*", "displaced-*", ".*", "_*", "vllm*", "completions*")
RUN_STATE = ("run_state.*", "trainer_state.json")


class HubError(OSError):
    """An upload has failed. What was to be sent is still on disk."""


class HubUploads(TrainerCallback):
    """Rank 0's. `write_card` writes README.md into a folder."""

    def __init__(self, config: NeuronOptions, write_card: Callable[[Path], None]) -> None:
        self.config, self.write_card = config, write_card
        self.repo_id = config.hub_model_id or Path(config.output_dir).resolve().name
        self.api, self.is_created = HfApi(token=config.hub_token), False
        self.pending: list[Future[Any]] = []

    def create_repo(self, token: str | None = None) -> None:
        if not self.is_created:
            private = self.config.hub_private_repo
            self.repo_id = self.api.create_repo(self.repo_id, token=token, private=private, exist_ok=True).repo_id
            self.is_created = True

    def upload(
        self, folder: Path, message: str, path: str = "", token: str | None = None, revision: str | None = None
    ) -> CommitInfo:
        revision, left_out = revision or self.config.hub_revision, () if path else STAYS_HERE
        try:
            self.create_repo(token)
            if revision and not revision.startswith("refs/"):
                self.api.create_branch(self.repo_id, branch=revision, token=token, exist_ok=True)
            return self.api.upload_folder(
                repo_id=self.repo_id,
                folder_path=folder,
                path_in_repo=path,
                commit_message=message,
                token=token,
                revision=revision,
                ignore_patterns=list(left_out),
            )
        except Exception as error:  # huggingface_hub passes on those of its HTTP client.
            raise self.failure(error) from None

    def failure(self, error: Exception) -> HubError:
        return HubError(
            f"Nothing was uploaded to {self.repo_id} ({type(error).__name__}: {' '.join(str(error).split()):.300}). "
            f"The run is saved in {self.config.output_dir} all the same. Check `hf auth whoami` and hub_model_id."
        )

    def try_to(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:
            warnings.warn(str(error if isinstance(error, HubError) else self.failure(error)), stacklevel=1)

    def finish(self) -> None:
        wait(self.pending)

    def on_init_end(self, *_: Any, **__: Any) -> None:
        self.try_to(self.create_repo)  # Now, so that a bad token is not first heard of hours in

    def on_save(self, args: NeuronOptions, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        is_busy = not all(each.done() for each in self.pending)
        if args.hub_strategy != "end" and (args.hub_always_push or not is_busy):
            self.try_to(lambda: self.send_checkpoint(state.global_step))

    def on_train_end(self, args: NeuronOptions, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.finish()

    def send_checkpoint(self, step: int) -> None:
        """From a copy, in the background, since `save_total_limit` may remove the checkpoint meanwhile."""
        name, strategy = f"checkpoint-{step}", self.config.hub_strategy
        paths = {"checkpoint": "last-checkpoint", "all_checkpoints": name}
        path, checkpoint = (
            next((paths[key] for key in paths if key == strategy), ""),
            Path(self.config.output_dir, name),
        )
        copy = Path(tempfile.mkdtemp(prefix="_upload-", dir=self.config.output_dir))

        def send() -> None:
            try:
                self.try_to(lambda: self.upload(copy / "model", f"Training in progress, step {step}"))
                if path:
                    self.try_to(lambda: self.upload(copy / name, f"Checkpoint of step {step}", path))
            finally:
                shutil.rmtree(copy, ignore_errors=True)

        try:
            shutil.copytree(checkpoint, copy / "model", ignore=shutil.ignore_patterns(*RUN_STATE))
            self.write_card(copy / "model")
            if path:
                shutil.copytree(checkpoint, copy / name)
        except OSError:
            shutil.rmtree(copy, ignore_errors=True)
            raise
        self.pending.append(self.api.run_as_future(send))
