"""The kinds of fault that the catalogue looks for, in a user's words, and the scenarios that look for each."""

from dataclasses import dataclass
from fnmatch import fnmatchcase


@dataclass(frozen=True)
class FaultKind:
    name: str
    patterns: str  # Of scenario names within the topic. A scenario is of the first kind that matches.
    # Any trainer that has the topic can have this fault. The others take a feature, such as RLOO or a filter.
    is_basic: bool = False
    # For a fault that one stage looks for. Its scenarios have their first kind as well.
    stage: str | None = None
    remedy: str = ""  # What gets that stage checked, where a scenario has passed without it

    def matches(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.patterns.split())


def basic(name: str, patterns: str, stage: str | None = None, remedy: str = "") -> FaultKind:
    return FaultKind(name, patterns, True, stage, remedy)


FAULT_KINDS = {
    "objective": [
        FaultKind("RLOO", "rloo*"),
        basic("gradient scale", "one-step dapo grpo dr-grpo* bnpo"),
        basic("gradient accumulation", "accumulated-* two-rollouts-in-a-step"),
        FaultKind("ratio clipping", "clip* far-apart delta"),
        FaultKind("reused rollouts", "rollout-over-two-steps rollouts-across-steps reused-in-turn"),
        FaultKind("other loss types", "cispo* sapo vespo* luspo"),
        FaultKind("sequence ratios", "sequence-ratio*"),
        FaultKind("KL term", "kl*"),
        FaultKind("reference policy", "lora-kl sync-reference"),
        FaultKind("off-policy mask", "off-policy-mask*"),
        FaultKind("entropy terms", "entropy-* adaptive-entropy"),
        FaultKind("gradient clipping", "small-gradient gradient-clipping"),
        FaultKind("optimizer and schedule", "schedule adamw"),
        FaultKind("bf16 updates", "bf16*"),
        FaultKind("options in combination", "everything"),
    ],
    "rewards": [
        FaultKind("RLOO baselines", "rloo-*"),
        basic("advantage scale", "scale-* tiny-spread large-offset outlier*"),
        basic("grouping", "repeated-prompt large-group"),
        basic("groups of equal rewards", "flat-group*"),
        basic("text given to rewards", "text"),
        FaultKind("several rewards", "weights normalize-then-sum"),
        FaultKind("missing rewards", "*unscored partly-scored"),
        FaultKind("shuffled data", "shuffled"),
        FaultKind("streamed data", "streamed"),
        FaultKind("dynamic sampling", "dynamic-sampling"),
    ],
    "logprobs": [
        basic("temperature in scoring", "temperature* unfiltered"),
        basic("model architectures", "mistral gemma2* gpt2 lfm2 qwen* granite rope-base"),
        basic("long or wide logits", "long-* large-vocabulary"),
        FaultKind("dropout", "*dropout*"),
    ],
    "masks": [
        FaultKind("tool tokens", "*tool-tokens*"),
        FaultKind("truncated completions", "*truncated*"),
        basic("stop tokens", "every-stop-token eos-in-prompt"),
        basic("padding in the loss", "sampled-pad overflow-in-padding"),
        basic("special tokens in prompts", "bos"),
        basic("one-token completions", "one-token*"),
        FaultKind("chat templates", "chat end-of-turn"),
    ],
    "invariance": [
        basic("dependence on padding", "padding pad-is-eos"),
        basic("dependence on row order", "row-order"),
        basic("dependence on micro-batches", "micro-batches-*"),
        FaultKind("packing and chunking", "small-rows"),
        FaultKind("activation checkpointing", "no-checkpointing"),
    ],
    "metrics": [
        basic("logged values", "logged-values micro-batches"),
        FaultKind("reward statistics", "unscored flat-groups"),
        FaultKind("clip ratios", "flat-groups-clip sequence-ratio"),
        FaultKind("metrics of other objectives", "entropy-bonus cispo vespo rloo"),
        FaultKind("logged loss", "*", stage="loss", remedy="log the objective as the loss"),
    ],
    "resume": [
        basic("lost training state", "between-rollouts lora"),
        FaultKind("lost data order", "shuffled"),
        FaultKind("lost rollout", "reused-rollout"),
        FaultKind("lost reference policy", "synced-reference"),
        FaultKind("lost entropy coefficient", "adaptive-entropy"),
    ],
    "sampling": [
        basic("stale sampler weights", "fresh-weights*"),
        basic("sampling temperature", "temperature"),
        basic("settings from the checkpoint", "checkpoint-*"),
        basic("shared random numbers", "independent"),
        FaultKind("sampling filters", "top-* min-p all-filters"),
        FaultKind("decoding with a cache", "greedy-*"),
        FaultKind("sampling in waves", "small-waves"),
    ],
    "text": [
        basic("retokenised completions", "sampled-tokens"),
        basic("chats and their templates", "system history tool-calls"),
        FaultKind("chat_template_kwargs", "template-options"),
        FaultKind("response template", "response-template"),
        basic("padded vocabulary", "padded-vocabulary"),
        FaultKind("reward models", "reward-model"),
    ],
    "episodes": [
        basic("tool tokens in the loss", "tool-tokens kl-and-ratio"),
        basic("turns and their limits", "turns iteration-limit length-limit"),
        basic("tools that fail", "failing-tool"),
        FaultKind("environments", "environment"),
    ],
    "models": [
        basic("default attention", "default-attention"),
        FaultKind("balancing loss", "router-loss"),
        FaultKind("PEFT's kinds and targets", "new-adapter activated-lora"),
        FaultKind("reference policy of an adapter", "*-reference"),
    ],
    "data": [
        basic("shuffling and streaming", "*shuffled"),
        basic("epochs and long runs", "schedule-over-epochs"),
    ],
    "evaluation": [basic("evaluation between steps", "*")],
    "defaults": [basic("default settings", "*")],
    "truncation": [
        basic("prompt truncation", "from-the-left rloo"),
        FaultKind("protected tokens", "chat-markers *protected*"),
        FaultKind("truncation counts", "count"),
    ],
    "offload": [
        basic("offloaded activations", "full rloo checkpointed"),
        basic("activation memory", "bytes"),
        FaultKind("names of saved weights", "*names"),
    ],
    "sharding": [
        basic("updates across devices", "replicas* fsdp-* rloo"),
        FaultKind("tensor parallelism", "tensor-parallel 2d-lora"),
        FaultKind("ZeRO-1", "zero1"),
        FaultKind("sharded checkpoints", "resume"),
        basic("sampling across devices", "sampling"),
        FaultKind(
            "memory on each device",
            "fsdp-* tensor-parallel 2d-lora zero1 resume",
            stage="memory",
            remedy="give Adam's moments to job.report",
        ),
        FaultKind("repeated all-gathers", "sampling", stage="gathers", remedy="check the trainer in eager mode"),
    ],
    "sync": [
        FaultKind("sampler correction", "correction-*"),
        basic("stale server weights", "full adapter merged reused-rollouts resume rloo prefix-cache"),
        FaultKind("weights sent to the server", "modules-to-save tied *wrapper* fsdp-*"),
        basic("sampling on the server", "filters stop-tokens"),
        FaultKind("overlapped rollouts", "overlap*"),
        FaultKind("recovery from server faults", "late-server killed restarted* slow malformed no-adapters"),
        FaultKind(
            "training on a wrong server",
            "deaf stale unbound-module another-* raw-log-probs no-dev-mode no-lora-updating gone",
        ),
    ],
    "graphs": [
        basic("recompiles", "*"),
        basic("host fallbacks", "*", "fallbacks"),
        basic("device reads", "*", "reads", "run on XLA"),
        FaultKind("wasted padding", "*", stage="padding", remedy="profile a run, as the suite cannot measure it"),
    ],
    "trainium": [
        basic("compiler rules", "rules*"),
        basic("results under Neuron's settings", "parity zero1-resume tensor-parallel sampling"),
        FaultKind("precompiling", "ahead-of-time*"),
        FaultKind("compiler errors", "rules*", stage="compiler", remedy="check `xla` with neuronx-cc installed"),
    ],
}


def kinds_of(scenario_id: str) -> list[FaultKind]:
    """Its own kind, and then those of its stages."""
    topic, _, name = scenario_id.partition("/")
    matching = [kind for kind in FAULT_KINDS[topic] if kind.matches(name)]
    own = next((kind for kind in matching if not kind.stage), FaultKind(name, name))
    return [own, *(kind for kind in matching if kind.stage)]
