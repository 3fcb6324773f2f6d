"""The kinds of scenario. All are plain data: `conformance` runs and judges them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .recordings import Recording
from .text import Tokenizer
from .vocabulary import END_OF_TURN, EOS, SMALL

# Options that say how a run is made, and not what it learns
EXECUTION_OPTIONS = (
    *("fsdp", "tensor_parallel_size", "zero1", "activation_offloading", "use_vllm", "vllm_sync", "vllm_overlap"),
    *("vllm_server_timeout", "vllm_request_timeout"),
)
NEW_ADAPTERS = ("new", "pissa")  # The trainer makes these from a config.


@dataclass(frozen=True)
class Model:
    family: str = "llama"  # A model type of transformers
    options: tuple[tuple[str, Any], ...] = ()  # For its config
    lora: bool = False
    pad_is_eos: bool = False
    adds_bos: bool = False  # Off in most scenarios, so that a trainer which gets BOS wrong is still judged on the rest
    stop_ids: tuple[int, ...] = (EOS,)
    vocabulary: int = SMALL
    generation: tuple[tuple[str, Any], ...] = ()  # For its generation config
    shunned: tuple[int, ...] = ()  # Tokens with log-probs near -100,000, which one update moves by hundreds
    modules_to_save: tuple[str, ...] = ()  # Trained in full, beside LoRA
    wrappers: tuple[str, ...] = ()  # Around each layer, innermost first: "checkpoint" or "compile"
    tokenizer: Tokenizer | None = None  # Byte-level BPE, in place of one token to a word
    adapter: str = ""  # In place of `lora`, a kind in `conformance.fixtures.adapters`
    lora_dropout: float = 0.0
    frozen: tuple[str, ...] = ()  # Parts of the names of weights that the user has frozen
    stops_often: bool = False  # Or a sampled completion would seldom end before the limit.

    def but(self, **options: Any) -> "Model":
        return replace(self, options=tuple((dict(self.options) | options).items()))


@dataclass(frozen=True)
class Run:
    """One training run."""

    options: Mapping[str, Any]  # Under the names of trl.GRPOConfig or trl.RLOOConfig
    model: Model = field(default_factory=Model)
    recording: Recording = field(default_factory=Recording)
    rewards: tuple[str, ...] = ("spread",)  # Names in scenarios.rewards
    reads_text: bool = False  # Rewards go by the text that the subject decoded, and not by its token ids.
    live: bool = False  # The subject samples for itself, and only the prompts of the recording are used.
    tuning: Mapping[str, Any] = field(default_factory=dict)  # Options that must not change the result
    algorithm: str = "grpo"
    streamed: bool = False
    interrupted_after: int | None = None  # The step after which the run is saved, and resumed in a new trainer
    pinned: frozenset[str] = frozenset()  # The options that were set for a reason. A subject may choose the others.
    devices: int = 1
    saves: bool = False  # The subject saves its model at the end, and the suite loads it.
    as_neuron: bool = False  # On XLA's CPU device, with PyTorch set up as AWS's libraries set it up
    default_attention: bool = False  # What transformers chooses, and not eager
    by_name: bool = False  # The trainer is given the model's folder.
    reward_kind: str = "function"  # Of the first: or "async", "object", "array" or "booleans"
    one_reward_name: bool = False  # As lambdas have
    skips_self_checks: bool = False  # A trainer's own, at start-up. They change no result, and compile graphs.
    at_defaults: bool = False  # The subject is given only the pinned options, and is held to its declared defaults.

    def but(self, **changes: Any) -> "Run":
        """A copy with other fields or options."""
        fields = {name: changes.pop(name) for name in list(changes) if name in self.__dataclass_fields__}
        fields.setdefault("options", {**self.options, **changes})
        return replace(self, pinned=self.pinned | set(changes), **fields)

    @property
    def splits_weights(self) -> bool:
        return bool(self.options.get("fsdp")) or self.options.get("tensor_parallel_size", 1) > 1

    def plainly(self) -> "Run":
        """The same training on one device, with nothing that must not change the result."""
        options = {name: value for name, value in self.options.items() if name not in EXECUTION_OPTIONS}
        if options.pop("generation_batch_size", None):
            options["steps_per_generation"] = self.micro_batches_per_rollout
        options["per_device_train_batch_size"] *= self.devices // self.options.get("tensor_parallel_size", 1)
        plain: dict[str, Any] = {
            "devices": 1,
            "saves": False,
            "streamed": False,
            "interrupted_after": None,
            "as_neuron": False,
        }
        plain |= {"default_attention": False, "by_name": False, "one_reward_name": False}
        run = self.but(options=options, model=replace(self.model, wrappers=()), reward_kind="function", **plain)
        return replace(run, pinned=self.pinned.intersection(options))

    @property
    def needs(self) -> set[str]:
        """What a subject must say that it supports."""
        extras: dict[str, object] = {
            "streaming": self.streamed,
            "resume": self.interrupted_after,
            "env_mask": self.recording.tools,
        }
        extras |= {"sharding": self.devices > 1, "saving": self.saves, "vllm": self.options.get("use_vllm")}
        extras |= {"correction": self.recording.sampler_gap}
        return {self.algorithm, *(name for name, needed in (extras | self.inputs).items() if needed)}

    @property
    def inputs(self) -> dict[str, object]:
        """By the name of its feature, whether the run has each kind of input."""
        model, options = self.model, self.options
        return {
            "text": model.tokenizer,
            "parsing": model.tokenizer and model.tokenizer.parses,
            "default_attention": self.default_attention,
            "linear_attention": "linear_attention" in dict(model.options).get("layer_types", ()),
            "experts": model.family.endswith("_moe"),
            "router_loss": self.router_loss_coef,
            "peft": model.adapter not in ("", "lora", "merged"),
            "activated_lora": model.adapter == "activated",
            "loading": self.by_name or model.adapter in NEW_ADAPTERS,
            "frozen_layers": model.frozen,
            "reward_kinds": self.reward_kind != "function" or self.one_reward_name,
            "reward_model": "model" in self.rewards,
            "epochs": options["max_steps"] < 0,
            "evaluation": self.recording.held_out,
            "tools": self.recording.plans,
            "environments": self.recording.has_environment,
        }

    @property
    def router_loss_coef(self) -> float:
        return self.options.get("router_aux_loss_coef", dict(self.model.options).get("router_aux_loss_coef", 0))

    @property
    def stop_ids(self) -> set[int]:
        """A chat's reply also ends where its template ends a turn."""
        return {*self.model.stop_ids, *[END_OF_TURN] * self.recording.is_chat}

    @property
    def micro_batches_per_rollout(self) -> int:
        options = self.options
        by_size = options.get("generation_batch_size", 0) // options["per_device_train_batch_size"]
        return by_size or options.get("steps_per_generation") or options["gradient_accumulation_steps"]

    @property
    def prompts_per_rollout(self) -> int:
        options = self.plainly().options
        return options["per_device_train_batch_size"] * self.micro_batches_per_rollout // options["num_generations"]

    @property
    def steps(self) -> int:
        """A run that goes by epochs has a whole number of steps in each."""
        options = self.options
        if options["max_steps"] > 0:
            return options["max_steps"]
        return math.ceil(options["num_train_epochs"] * self.steps_in_an_epoch)

    @property
    def steps_in_an_epoch(self) -> float:
        rollouts = (len(self.recording.prompt_words) - self.recording.held_out) // self.prompts_per_rollout
        micro_batches = rollouts * self.micro_batches_per_rollout * self.options["num_iterations"]
        return micro_batches / self.options["gradient_accumulation_steps"]


@dataclass(frozen=True)
class Scenario:
    id: str
    claim: str
    run: Run
    core: bool = field(default=False, kw_only=True)  # A subject must support one of these to be checked at all.
    full_only: bool = field(default=False, kw_only=True)
    # "advantages" or "objective", if the scenario can check that as a plain function, without its trainer
    function: str | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Parity(Scenario):
    """The subject must train as the reference does in fp64."""

    # Each is the run with its point missed. The suite must tell it apart, or the scenario has not reached its case.
    controls: Mapping[str, Run]
    same_as: Run | None = None  # For an invariance: the run that the reference makes instead
    metrics: tuple[str, ...] = ()  # Logged values to compare, beyond the reward and the loss


@dataclass(frozen=True)
class Sharded(Parity):
    """And no device may hold more than these fractions of the bytes."""

    most_weights: float = 1
    most_optimizer: float = 1


@dataclass(frozen=True)
class Offload(Parity):
    """And no more than this fraction of what the forward pass saves may stay on the device."""

    most_left: float = 0.3
    most_left_on_xla: float = 0.5  # Or under any compiler: of the working memory, where a recomputed layer counts too


@dataclass(frozen=True)
class ServerFault:
    """What goes wrong with the vLLM server, by the name of its method in `conformance.fixtures.vllm.faults`."""

    name: str
    after_rollouts: int = 0


Trouble = ServerFault  # Its released name


@dataclass(frozen=True)
class Sync(Parity):
    """And each rollout must come from a vLLM server that holds the policy as it then stands."""

    sends_adapter: bool = False  # Nothing else may be sent.
    trouble: ServerFault | None = None


@dataclass(frozen=True)
class Refusal(Scenario):
    """The run must stop with an error, having taken the steps of the rollouts before the fault and no others."""

    trouble: ServerFault
    names: str  # What the error must mention


@dataclass(frozen=True)
class Distribution(Scenario):
    """The tokens that the subject samples must follow its policy, as it stood at each step."""

    controls: Mapping[str, Mapping[str, Any]]  # Wrong sampling options, which the same tokens must rule out
    most_gathers: float | None = None  # The bytes that a rollout may all-gather, over those of the weights


@dataclass(frozen=True)
class Graphs(Scenario):
    """A whole run on XLA must stay within these counts, with no fallback to the host."""

    warm_steps: int  # Nothing may compile after these.
    most_graphs: int
    most_reads_per_step: int
    most_padding: float = 1 / 3
    most_reads_in_warm_up: int | None = None  # If a step may then read more often
    contrast: Run | None = None  # The reference makes this run on the same device, and must break the limits.


@dataclass(frozen=True)
class Compilable(Scenario):
    """No graph of the run may break a published rule of Trainium's compiler, or draw a warning from one."""


@dataclass(frozen=True)
class AheadOfTime(Scenario):
    """With NEURON_EXTRACT_GRAPHS_ONLY=1, the subject must compile the graphs of the real run, and do nothing else."""


@dataclass(frozen=True)
class Generated(Scenario):
    """A point in the space of `scenarios.generated`."""

    case: Mapping[str, str]
    is_mix: bool = False  # A subject is then run on as much of the case as it supports, and is not known to fail.
    skips_self_checks: bool = False  # As a run's


def of_function(function: str, *scenarios: Parity) -> list[Parity]:
    return [replace(scenario, function=function) for scenario in scenarios]
