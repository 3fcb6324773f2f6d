"""What the suite gives a subject, and what it asks back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer


class Unsupported(Exception):
    """Raise this from `train` for a job that the trainer does not claim to handle."""


@dataclass
class TrainedSample:
    """One completion of an update, with only the tokens that count in the loss. Fields left None are not compared.

    Report them in the order that they were trained on.
    """

    prompt_ids: Sequence[int]
    completion_ids: Sequence[int]
    advantage: float | Sequence[float] | None = None  # Or one for each token
    log_probs: Sequence[float] | None = None
    old_log_probs: Sequence[float] | None = None  # Under the policy that sampled it. Only an audit compares these.


@dataclass
class Step:
    weights: dict[str, Tensor]
    log: dict[str, float]
    gradients: dict[str, Tensor] | None
    samples: list[TrainedSample] | None
    # The fraction of the weights' bytes, and of the optimizer state's, that is on one device
    shard_fractions: dict[str, float] = field(default_factory=dict)
    first_moments: dict[str, Tensor] | None = None  # Adam's, if they were reported in a way that names them
    devices: frozenset[str] = frozenset()  # The types of those that the weights were on
    allows_tf32: bool = False  # PyTorch's switch for a GPU's matrix products was on.


@dataclass
class Job:
    """One training run. Train on it with the real loop, and call `report` after each update."""

    model_path: str  # A folder with the model and its tokenizer
    adapter_path: str | None  # A LoRA adapter to go on training, if any
    output_dir: str
    rows: Any  # A list of dicts, or for "streaming" a datasets.IterableDataset
    reward_funcs: list[Any]  # Functions. With "reward_model", one may be the folder of a sequence classifier.
    options: dict[str, Any]  # Under the names of trl.GRPOConfig
    tuning: dict[str, Any]  # Under the names of NeuronGRPOConfig. They change no result: apply those that you have.
    # If set, use it in place of generation. It takes a prompt's ids for each completion, and gives raw tokens.
    sampler: Callable[..., list[list[int]]] | None
    inspecting: bool  # False while device reads are counted: gather no gradients or samples then.
    # A subject meets these only if it says that it supports "rloo", "env_mask" or "resume".
    algorithm: str = "grpo"
    rollout_func: Callable[..., dict[str, Any]] | None = None  # As TRL's: it takes the place of `sampler`.
    stop_after: int | None = None  # After this step, save the run in `output_dir` and return.
    resume: bool = False  # Go on from what was saved there.
    after_step: Callable[[], None] = lambda: None
    steps: list[Step] = field(default_factory=list)
    # And these only if it supports "sharding" or "saving".
    devices: int = 1  # `train` is called in a process for each, with the environment that torchrun would give it.
    saves: bool = False  # At the end, save the model or its adapter in `output_dir`, for transformers or PEFT.
    wrappers: tuple[str, ...] = ()  # That `load_model` puts around each layer
    # With "correction": each list of tokens from `sampler` has the sampler's log-probs as its attribute `log_probs`.
    has_sampler_log_probs: bool = False
    # Call it once the trainer is built, or what that read from the device counts towards step 1.
    after_setup: Callable[[], None] = lambda: None
    # With "evaluation": evaluate on these as `options` says, and call `report_evaluation` each time.
    eval_rows: list[dict[str, Any]] | None = None
    evaluations: list[tuple[int, dict[str, float]]] = field(default_factory=list)  # The steps before each, and its log
    # With "loading": the trainer does these itself. It calls `report_start` once it has added the adapter.
    by_name: bool = False  # Give it `model_path` alone, in place of the model and the tokenizer.
    peft_config: Any = None
    start: dict[str, Tensor] = field(default_factory=dict)
    skips_self_checks: bool = False  # The trainer may leave out checks of its own at start-up, to save time.
    at_defaults: bool = False  # With `defaults` declared: set `options` as a user would, and leave all else alone.
    # What `load_model` does
    default_attention: bool = False  # Or else eager
    merges_adapter: bool = False
    frozen: tuple[str, ...] = ()  # Parts of the names of the weights that `load_model` freezes
    before_rewards: Callable[[], None] = lambda: None  # The first reward function calls this itself.
    device: str = "cpu"  # The type of the device to train on, such as "cuda". `load_model` does not move the model.
    # With "tools" and "environments": as TRL takes them. `sampler` is called for each turn, with all tokens so far.
    tools: list[Callable[..., Any]] | None = None
    environment_factory: Callable[[], Any] | None = None
    after_load: Callable[[Any], None] = lambda model: None  # `load_model` calls this itself.

    def load_model(self) -> Any:
        """The model in fp32 on the CPU, with its adapter if it has one."""
        from .loading import load_model, wrapped

        model = load_model(self.model_path, self.adapter_path, self.default_attention, self.merges_adapter, self.frozen)
        self.after_load(model)
        return wrapped(model, self.wrappers)

    def load_tokenizer(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        return PreTrainedTokenizerFast.from_pretrained(self.model_path)

    def report(
        self,
        model: Any,
        log: Mapping[str, Any],
        gradients: Mapping[str, Tensor] | None = None,
        samples: Iterable[TrainedSample] | None = None,
        moments: Optimizer | Mapping[str, Tensor] | Iterable[Tensor] | None = None,
    ) -> None:
        """`model` is the trained module, or its weights by name. `log` holds the step's metrics under TRL's names.

        `moments` is the Adam optimizer after its step. Or else it is the first moments by the weights' names, from
        which a gradient's size is read, or all the moments that this process holds, whose bytes are counted.
        """
        from .tensors import Moments, allows_tf32, bytes_on_one_device, copies

        self.after_step()
        weights = dict(model.named_parameters()) if hasattr(model, "named_parameters") else model
        numbers = numbers_in(log)
        samples = list(samples or [])
        if not all(isinstance(sample, TrainedSample) for sample in samples):
            raise TypeError("Each of the samples given to job.report must be a conformance.TrainedSample.")
        if self.inspecting:
            step = Step(copies(weights), numbers, copies(gradients) if gradients else None, samples or None)
            held = Moments.of(moments)
            step.first_moments = held.first_by_name(weights)
            if self.devices > 1:
                total = count_values(weights.values())
                step.shard_fractions["weights"] = bytes_on_one_device(weights.values()) / (4 * total)
            if self.devices > 1 and held:
                trained = count_values(weight for weight in weights.values() if weight.requires_grad)
                step.shard_fractions["optimizer state"] = bytes_on_one_device(held) / (2 * 4 * trained)
        else:
            step = Step({}, numbers, None, None)
        step.devices = frozenset(weight.device.type for weight in weights.values() if weight is not None)
        step.allows_tf32 = "cuda" in step.devices and allows_tf32()
        self.steps.append(step)

    def report_start(self, model: Any) -> None:
        """Before step 1, as a new adapter's weights are random."""
        from .tensors import copies

        if not self.steps:
            self.start.update(copies(dict(model.named_parameters()) if hasattr(model, "named_parameters") else model))

    def report_evaluation(self, log: Mapping[str, Any]) -> None:
        """`log` holds `eval_reward`, and any other metric under TRL's name."""
        self.evaluations.append((len(self.steps), numbers_in(log)))


def numbers_in(log: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in log.items() if hasattr(value, "__float__")}


def count_values(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


class Subject(Protocol):
    """A trainer under test.

    It may also have `conformance`, a dict of what it supports and of what it does differently on purpose, and any
    field of `Capabilities` as an attribute: `graphs/` runs if `device` starts with "xla", and with `spmd = True` a
    job whose weights are sharded comes to one process that has all the devices.
    """

    def train(self, job: Job) -> None: ...
