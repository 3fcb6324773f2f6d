"""Weighing a pass: whether the subject's run reached the case that its scenario is about."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from scenarios.evidence import OF_A_PART, OF_THE_POINT, evidence_for
from scenarios.kinds import Run, Scenario, Sharded
from scenarios.vocabulary import EOS

from ..api.results import Result
from ..compare.controls import WIDEST_BOUNDS
from ..compare.stages import update_error
from ..fixtures.observation import Observation
from ..fixtures.runs import make_job
from ..launch.distributed import Launcher, observe_rank
from ..oracle.run import by_oracle
from ..private.torch import WRAPPER_ATTRIBUTES
from .offloading import Copies

MOST_OF_A_SPLIT = 0.9  # Of the weights' bytes on one device. Tensor parallelism leaves some whole.
BLOCK_TOKENS = 128  # Of vLLM's prefix cache on a CPU


class Missing(NamedTuple):
    part: str
    reason: str
    remedy: str
    is_unseen: bool = False  # The case may well have been reached, where the suite cannot look.


@dataclass
class Sightings:
    """What can be seen only inside the subject's process. The oracle neither offloads nor wraps."""

    wanted: set[str] = field(default_factory=set)
    copies: Copies = field(default_factory=Copies)
    submodules: set[str] = field(default_factory=set)  # The names that modules were attached under

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            if "offloaded" in self.wanted:
                stack.enter_context(self.copies.watching())
            if "wrapped" in self.wanted:
                stack.enter_context(register_module_module_registration_hook(lambda _, n, __: self.submodules.add(n)))
            yield


@dataclass
class Witness(Launcher):
    """A launcher that keeps what it saw of the subject."""

    observations: list[Observation] = field(default_factory=list)
    sightings: Sightings = field(default_factory=Sightings)
    details: dict[str, Any] = field(default_factory=dict)  # Of the pass that is weighed

    def observe(self, run: Run) -> Observation:
        self.observations.append(super().observe(run))
        return self.observations[-1]

    @property
    def found(self) -> Observation:
        return self.observations[0]

    def unseen_stages(self) -> list[str]:
        """Those that the subject reported too little for. A fault in one shows first at a later stage."""
        steps = [step for found in self.observations for step in found.steps]
        samples = [sample for step in steps for sample in step.samples or []]
        if not all(step.samples for step in steps):
            return ["advantages", "log-probs"]
        lacks = {"advantages": "advantage", "log-probs": "log_probs"}
        return [stage for stage, name in lacks.items() if any(getattr(each, name) is None for each in samples)]

    def watching(self, scenario: Scenario) -> AbstractContextManager[None]:
        self.sightings.wanted = set(evidence_for(scenario.id, OF_THE_POINT))
        if self.subject.capabilities.is_compiled:
            self.sightings.wanted.discard("offloaded")
        return self.sightings.watching()

    def observations_of_ranks(self, run: Run, output_dir: str) -> list[Observation]:
        pairs = self.on_ranks(observe_watching, run, output_dir, self.sightings)
        self.sightings = pairs[0][1]
        return [found for found, _ in pairs]


def observe_watching(
    subject_name: str, run: Run, output_dir: str, sightings: Sightings
) -> tuple[Observation, Sightings]:
    with sightings.watching():
        return observe_rank(subject_name, run, output_dir), sightings


def weigh(result: Result, scenario: Scenario, witness: Witness) -> Result:
    """A pass, with the parts that could not have failed. If its whole point could not, it is unsupported."""
    witness.details = result.details
    for table in (OF_THE_POINT, OF_A_PART):
        for name in evidence_for(scenario.id, table):
            if not (missing := EVIDENCE[name](scenario, witness)):
                continue
            not_checked = result.not_checked | {missing.part: missing.reason}
            if table is OF_THE_POINT and not missing.is_unseen:
                message = f"Agrees, but could not have failed. {missing.reason}"
                return Result(
                    scenario.id,
                    "unsupported",
                    None,
                    None,
                    None,
                    message,
                    not_checked=not_checked,
                    remedy=missing.remedy,
                )
            result = replace(result, not_checked=not_checked, remedy=missing.remedy)
    return result


def shuffled(scenario: Scenario, witness: Witness) -> Missing | None:
    run = scenario.run
    rows = [each.ids for each in run.recording.prompts(1, run.options["max_completion_length"])]
    taken = [sorted({rows.index(prompt) for prompt, _ in step}) for step in witness.found.rewarded]
    first_epoch = [index for step in taken for index in step][: len(rows)]
    if first_epoch != sorted(first_epoch):
        return None
    return Missing("shuffling", "The rows were taken in the dataset's order.", "apply shuffle_dataset")


def saved_to_resume(scenario: Scenario, witness: Witness) -> Missing | None:
    """A subject that starts over takes too many steps, and has failed already."""
    if not scenario.run.interrupted_after or any(path.is_file() for path in Path(witness.found.output_dir).rglob("*")):
        return None
    reason = "Nothing was saved in job.output_dir, so the run may have gone on from memory."
    return Missing("resuming", reason, "resume from files in job.output_dir")


def tuned(scenario: Scenario, witness: Witness) -> Missing | None:
    """Each option makes a case of its own, so one is enough for the point."""
    tuning, applied = scenario.run.tuning, witness.subject.capabilities.applies_tuning
    if not (names := " or ".join(name for name in tuning if name not in applied)):
        return None
    reason, is_begun = f"The subject does not say that it applies {names}.", any(name in applied for name in tuning)
    return Missing("tuning", reason, "apply job.tuning, and list it in applies_tuning", is_begun)


def offloaded(scenario: Scenario, witness: Witness) -> Missing | None:
    if witness.subject.capabilities.is_compiled:
        reason = "What a compiled graph offloads cannot be seen. Only offload/bytes shows that it does."
        return Missing("offloading", reason, "check the trainer in eager mode", is_unseen=True)
    if witness.sightings.copies.count:
        return None
    return Missing("offloading", "No saved tensor came back as a copy.", "apply activation_offloading")


def memory_measured(scenario: Scenario, witness: Witness) -> Missing | None:
    if not witness.subject.capabilities.on_neuron_cores:
        return None
    return Missing("memory", "A Neuron core does not tell what memory a graph works in.", "run on XLA's CPU device")


def wrapped(scenario: Scenario, witness: Witness) -> Missing | None:
    if witness.needs_processes(scenario.run):
        return Missing("wrappers", "The model was built in another process.", "run on XLA's CPU device", True)
    if len(witness.sightings.submodules.intersection(WRAPPER_ATTRIBUTES)) >= len(scenario.run.model.wrappers):
        return None
    return Missing("wrappers", "The model's layers were never wrapped.", "train the model of job.load_model()")


def split(scenario: Scenario, witness: Witness) -> Missing | None:
    if not scenario.run.splits_weights or witness.found.steps[-1].shard_fractions["weights"] <= MOST_OF_A_SPLIT:
        return None
    return Missing("sharding", "A device held all the weights that were reported.", "shard, and report the shards")


def moments_reported(scenario: Scenario, witness: Witness) -> Missing | None:
    is_limited = scenario.most_optimizer < 1 if isinstance(scenario, Sharded) else scenario.run.options.get("zero1")
    if not is_limited or "optimizer state" in witness.found.steps[-1].shard_fractions:
        return None
    return Missing("memory", "The optimizer's state was not reported.", "give Adam's moments to job.report")


def loss_compared(scenario: Scenario, witness: Witness) -> Missing | None:
    if witness.subject.declaration.logged_loss == "objective":
        return None
    return Missing("loss", "The subject declares that it logs another loss.", "log the objective as the loss")


def lost_in_bf16(scenario: Scenario, witness: Witness) -> Missing | None:
    """Weights that were kept in bf16 would lose most of the update."""
    before, update = witness.found.weights_before(0), witness.found.update(0)
    lost = sum(
        ((before[name].bfloat16() + step).bfloat16().double() - before[name].bfloat16() - step).square().sum()
        for name, step in update.items()
    )
    if lost > sum(step.square().sum() for step in update.values()) / 4:
        return None
    return Missing("update", "The step is large enough for weights in bf16 to keep it.", "take a plain step")


def rounded_to_bf16(scenario: Scenario, witness: Witness) -> Missing | None:
    exact = by_oracle(scenario.run, witness.subject.declaration, witness.found)
    if update_error(witness.found, exact) > WIDEST_BOUNDS["fp32"]:
        return None
    return Missing("bf16", "The update is as exact as one in fp32.", "apply bf16")


@torch.no_grad()
def has_dropout(scenario: Scenario, witness: Witness) -> Missing | None:
    model, ids_BL = make_job(scenario.run)[0].load_model().train(), torch.arange(16)[None]
    if not torch.equal(model(ids_BL).logits, model(ids_BL).logits):
        return None
    return Missing("dropout", "The installed transformers drops nothing in this model.", "use another transformers")


def merged(scenario: Scenario, witness: Witness) -> Missing | None:
    if witness.details["reloads"]:
        return None
    return Missing("merging", "No merged weights were sent.", "apply vllm_sync")


def sent_an_adapter(scenario: Scenario, witness: Witness) -> Missing | None:
    if witness.details["adapters"]:
        return None
    return Missing("adapters", "It merges an adapter into the weights that it sends.", "send the adapter alone")


def stopped_otherwise(scenario: Scenario, witness: Witness) -> Missing | None:
    others = set(scenario.run.model.stop_ids) - {EOS}
    if any(tokens[-1] in others for step in witness.found.rewarded for _, tokens in step):
        return None
    return Missing("masks", "No completion drew a stop token other than EOS.", "send the server other seeds")


def shared_a_block(scenario: Scenario, witness: Witness) -> Missing | None:
    blocks = [{prompt[:BLOCK_TOKENS] for prompt, _ in step if prompt[BLOCK_TOKENS:]} for step in witness.found.rewarded]
    if any(one & other for one, other in combinations(blocks, 2)):
        return None
    return Missing("sync", "No two rollouts shared a block of the prefix cache.", "send whole prompts")


EVIDENCE: dict[str, Callable[[Any, Witness], Missing | None]] = {
    each.__name__: each
    for each in (
        *(shuffled, saved_to_resume, tuned, offloaded, memory_measured, wrapped, split, moments_reported),
        *(loss_compared, lost_in_bf16, rounded_to_bf16, has_dropout, merged, stopped_otherwise, shared_a_block),
        sent_an_adapter,
    )
}
