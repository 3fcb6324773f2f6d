"""The state of a run on disk: its tensors as safetensors and the rest as JSON, so that nothing is unpickled."""

import json
import random
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import set_seed

from ..devices import device_type, opened_accelerator
from ..options import Options
from ..pretrained import weights_unused_by_text

FORMAT = 1
STATE, TENSORS = "run_state.json", "run_state.safetensors"
# These decide which prompts each step trains on, so a saved place in the data means nothing under other values.
BATCH = "per_device_train_batch_size"
FIXED_OPTIONS = (
    *("num_generations", BATCH, "gradient_accumulation_steps", "steps_per_generation"),
    *("num_iterations", "shuffle_dataset", "seed", "optim"),
)


def write_state(folder: Path, state: dict[str, Any], writer: str, config: Options) -> None:
    tensors: dict[str, Tensor] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors[str(len(tensors))] = value.detach().cpu().contiguous().clone()
            return {"tensor": str(len(tensors) - 1)}
        if isinstance(value, dict):  # As pairs, since JSON would turn an optimizer's integer keys into text
            return {"pairs": [[key, encode(item)] for key, item in value.items()]}
        return [encode(item) for item in value] if isinstance(value, list | tuple) else value

    saved = {"format": FORMAT, "writer": writer, "options": fixed_options(config), "state": encode(state)}
    save_file(tensors, folder / TENSORS)
    saved["files"] = sorted(path.name for path in folder.glob("*.safetensors"))  # With the model's, if it is there
    (folder / STATE).write_text(json.dumps(saved | {"checksum": checksum(saved, folder)}))


def checksum(saved: dict[str, Any], folder: Path) -> int:
    value = zlib.crc32(json.dumps([saved["options"], saved["state"]]).encode())
    for name in saved["files"]:
        with (folder / name).open("rb") as file:
            while block := file.read(1 << 24):
                value = zlib.crc32(block, value)
    return value


def damage_in(folder: Path) -> str | None:
    """What keeps the state in `folder` from being read, if anything."""
    try:
        saved = json.loads((folder / STATE).read_text())
        if saved["format"] == FORMAT and saved["checksum"] != checksum(saved, folder):
            return "its files do not match their checksum"
    except OSError as error:
        if (folder / "trainer_state.json").exists() and not any((folder / name).exists() for name in (STATE, TENSORS)):
            return "it holds no run state of this trainer's, as it was written with save_only_model or by another"
        return f"{Path(error.filename or folder).name} cannot be read ({error.strerror})"
    except (ValueError, KeyError, TypeError):
        return f"{STATE} is damaged"
    return None


def read_state(folder: Path, writer: str, config: Options) -> dict[str, Any]:
    def decode(value: Any) -> Any:
        if isinstance(value, dict):
            return tensors[value["tensor"]] if "tensor" in value else {key: decode(v) for key, v in value["pairs"]}
        return [decode(item) for item in value] if isinstance(value, list) else value

    try:
        saved = json.loads((folder / STATE).read_text())
        if (saved["format"], saved["writer"]) != (FORMAT, writer):
            raise ValueError(f"{saved['writer']} wrote it in format {saved['format']}, and this is {writer} {FORMAT}")
        tensors = load_file(folder / TENSORS)
        for name, value in fixed_options(config).items():
            if saved["options"][name] != value:
                across = " over all its devices" if name == BATCH else ""
                raise ValueError(f"it was trained with {name}={saved['options'][name]!r}{across}, not {value!r}")
        return decode(saved["state"])
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise ValueError(f"The run cannot be resumed from {folder}: {error}.") from error


def fixed_options(config: Options) -> dict[str, Any]:
    """The batch counts over all devices, so a run may go on with another number of them."""
    return {name: getattr(config, name) for name in FIXED_OPTIONS} | {BATCH: config.micro_batch_size}


def with_prompt(checksum: int | None, prompt: Any) -> int:
    """The checksum of a dataset's prompts, with one more."""
    return zlib.crc32(ascii(prompt).encode(), checksum or 0)


def identity_of(model: Any, prompts_checksum: int | None) -> dict[str, Any]:
    """What a run depends on, and its checkpoints leave out. The model must not be sharded yet."""
    frozen = [weight for weight in model.parameters() if not weight.requires_grad and weight.ndim == 2]
    sums = {weight: zlib.crc32(weight[0, :8].to("cpu", torch.bfloat16).float().numpy().tobytes()) for weight in frozen}
    adapters = getattr(model, "peft_config", {}).values()
    return {
        "base": sum(sums.values()),
        "base unused by text": sum(sums.get(weight, 0) for weight in weights_unused_by_text(model)),
        "scales": [[getattr(each, name, None) for name in ("lora_alpha", "use_rslora")] for each in adapters],
        "data": prompts_checksum,
    }


def check_identity(saved: dict[str, Any], live: dict[str, Any], folder: Path) -> None:
    for name, what in {"base": "on another base model", "scales": "with another lora_alpha or use_rslora"}.items():
        if saved[name] != live[name]:
            raise ValueError(f"The run cannot be resumed from {folder}: it was trained {what}.")
    if saved["data"] != live["data"]:
        warnings.warn(
            f"{folder} was trained on other prompts. The run goes on at the same place in these.", stacklevel=1
        )


def check_fits(state: dict[str, Any], live: dict[str, Any], has_reference: bool, folder: Path) -> None:
    if has_reference and not state["ref_weights"] and state["rollout"]:
        raise ValueError(
            f"The run cannot be resumed from {folder} with beta above 0: its rollout was scored with beta=0."
        )
    saved = state["weights"]
    for name in sorted(saved.keys() | live.keys()):
        if name not in saved or name not in live or saved[name].shape != live[name].shape:
            raise ValueError(f"The run cannot be resumed from {folder}: it trained other weights, such as {name}.")


def reward_states(state: dict[str, Any], dp_rank: int) -> dict[str, Any]:
    """Each data-parallel rank has its own. Format 1 need not have the key."""
    by_rank = state.get("rewards", [{}])
    return by_rank[dp_rank % len(by_rank)]


def load_moments(optimizer: Any, moments: dict[int, Any]) -> None:
    """Only what was learned is loaded, so the new run's learning rate and other options hold."""
    optimizer.load_state_dict({"state": moments, "param_groups": optimizer.state_dict()["param_groups"]})


def set_step(schedule: Any, step: int) -> None:
    schedule.last_epoch = step - 1
    with warnings.catch_warnings(action="ignore"):  # That the optimizer has not stepped yet
        schedule.step()


def random_state() -> dict[str, Any]:
    """Sampling needs none. A reward function or a sampler of the user's may draw from these."""
    kind, keys, *rest = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": [kind, np.asarray(keys).tolist(), *rest],
        "torch": torch.get_rng_state(),
    }
    device = opened_accelerator()
    return state | ({device: torch.get_device_module(device).get_rng_state()} if device else {})


@contextmanager
def own_random_state(seed: int) -> Iterator[None]:
    """What is drawn inside follows from `seed`, and what is drawn afterwards is as if nothing had been."""
    before = random_state()
    try:
        set_seed(seed)
        yield
    finally:
        set_random_state(before)


def set_random_state(state: dict[str, Any]) -> None:
    version, numbers, gaussian = state["python"]
    random.setstate((version, tuple(numbers), gaussian))
    np.random.set_state(tuple(state["numpy"]))
    if (kind := device_type(use_cpu=False)) in state:
        torch.get_device_module(kind).set_rng_state(state[kind])
    torch.set_rng_state(state["torch"])  # Last, since TorchNeuron seeds the CPU's generator from its own.
