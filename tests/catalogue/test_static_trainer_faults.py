"""Faults that only a static-shape trainer can have. Each must fail its scenario at the right stage."""

from pathlib import Path

import pytest
import torch
from helpers import evidence

from conformance.checks.dispatch import judge
from conformance.subjects.neuron import NeuronSubject
from neuron_impl.kernels import attention
from neuron_impl.model import activation_checkpoint, policy, recurrent
from neuron_impl.packing import pack
from neuron_impl.parallel import layout
from neuron_impl.rollout import vllm
from neuron_impl.sampling import decode, kv_cache, scheduler, slot_layout, slots
from scenarios import CATALOGUE


def wrap(patch, owner, name, change):
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **kwargs: change(original, *args, **kwargs))


def window_ignored(patch):
    patch.setattr(attention.AttentionRule, "is_visible", lambda self, query, key: key <= query)


def head_without_the_model(patch):
    patch.setattr(policy.Policy, "logits", lambda self, hidden: self.model.lm_head(hidden).float())


def packed_regardless(patch):
    patch.setattr(policy, "mixers_of", lambda model: [])


def prompts_state_not_passed_on(patch):
    wrap(patch, recurrent.StateCache, "__init__", lambda build, self, before: build(self, None))


def embeddings_untied(patch):
    def untie(move, moved, how):
        moved.lm_head.weight = torch.nn.Parameter(moved.lm_head.weight.detach().clone())

    wrap(patch, layout, "move", untie)


def history_dropped(patch):
    wrap(patch, pack, "block_histories", lambda find, *args: (find(*args)[0], find(*args)[1] * 0 + pack.NOWHERE))


def chunks_detached(patch):
    wrap(
        patch,
        activation_checkpoint.Recompute,
        "__call__",
        lambda call, self, function, hidden, *rest, **more: call(
            self, function, hidden.detach() if hidden.ndim == 2 else hidden, *rest, **more
        ),
    )


def no_gradient_without_checkpointing(patch):
    wrap(
        patch,
        policy.Policy,
        "hidden",
        lambda hidden, self, *args: (
            hidden(self, *args) if "forward" in vars(self.decoder.layers[0]) else hidden(self, *args).detach()
        ),
    )


def position_stuck(patch):
    def at_the_start(hidden, self, ids, positions, layout):
        return hidden(self, ids, getattr(layout, "starts_B1", positions), layout)

    wrap(patch, policy.Policy, "hidden", at_the_start)


def position_stuck_in_a_wave(patch):
    patch.setattr(scheduler.LocalSampler, "pool_for", lambda *_: None)
    wrap(patch, decode, "positions", lambda positions, state, wave: positions(state, wave) - state.step_1)


def cache_not_written(patch):
    def forget(attend, self, *args):
        before = kv_cache.KVCache(*map(torch.clone, self.completion_caches[len(self.stored)]))
        output = attend(self, *args)
        self.stored[-1] = before
        return output

    wrap(patch, slot_layout.SlotLayout, "attend", forget)


def next_prompt_not_stored(patch):
    patch.setattr(slots.SlotPrograms, "store", lambda self, kept, *_: kept)


def two_versions_behind(patch):
    wrap(patch, vllm.OverlappingSampler, "sync", lambda sync, self, step: step == 1 or sync(self, step))


def rollout_ahead_not_saved(patch):
    patch.setattr(vllm.OverlappingSampler, "state_dict", lambda self: None)


IN_THE_STATIC_TRAINER = [
    ("sync/overlap", "sync", two_versions_behind),
    ("sync/overlap-resume", "sync", rollout_ahead_not_saved),
    ("logprobs/mistral", "log-probs", window_ignored),
    ("logprobs/qwen2", "log-probs", window_ignored),
    ("logprobs/gemma2-bf16", "log-probs", window_ignored),
    ("logprobs/gemma2", "log-probs", head_without_the_model),
    ("logprobs/granite", "log-probs", head_without_the_model),
    ("logprobs/lfm2", "log-probs", packed_regardless),
    ("logprobs/lfm2", "log-probs", prompts_state_not_passed_on),
    ("logprobs/qwen3", "gradient", embeddings_untied),
    ("logprobs/long-rows", "log-probs", history_dropped),
    ("invariance/small-rows", "gradient", chunks_detached),
    ("invariance/no-checkpointing", "gradient", no_gradient_without_checkpointing),
    ("sampling/small-waves", "sampling", next_prompt_not_stored),
    ("sampling/greedy-mistral", "sampling", window_ignored),
    ("sampling/greedy-qwen2", "sampling", window_ignored),
    ("sampling/greedy-gemma2", "sampling", window_ignored),
    ("sampling/greedy-gpt2", "sampling", position_stuck),
    ("sampling/greedy-qwen3", "sampling", position_stuck_in_a_wave),
    ("sampling/greedy-granite", "sampling", cache_not_written),
    ("sampling/greedy-lfm2", "sampling", prompts_state_not_passed_on),
]

ON_XLA = [
    ("graphs/one-bucket", "compiles", "NoBuckets"),
    ("graphs/three-buckets", "compiles", "StepCountInAShape"),
    ("graphs/varying-completions", "compiles", "TightestRows"),
    ("graphs/varying-completions", "padding", "HidesItsPadding"),
    ("graphs/reused-rollouts", "fallbacks", "NansumInTheLog"),
    ("graphs/whole-objective", "compiles", "LateSync"),
    ("graphs/rloo", "reads", "PenaltyReadTwice"),
    ("graphs/vllm", "reads", "AdapterReadByLayer"),
    ("graphs/sharded", "compiles", "MomentsUnsharded"),
    ("graphs/zero1", "reads", "OneAllReduceForEachWeight"),
    ("sharding/zero1", "update", "EveryRankUpdatesTheFirstSlice"),
    ("trainium/rules", "rules", "TopKBySorting"),
    ("trainium/rules-whole-objective", "rules", "TokensCountedByAScatter"),
    ("trainium/rules-vllm", "rules", "FiltersFoundBySorting"),
    ("trainium/rules-sharded", "rules", "NormBySortedSquares"),
    ("trainium/parity", "log-probs", "NeedsSixtyFourBits"),
    ("graphs/rloo", "reads", "ReadsWhileBuilding"),
    ("trainium/zero1-resume", "update", "MomentsOfTheFirstRankLoaded"),
    ("trainium/tensor-parallel", "update", "InputGradientNotSummed"),
    ("trainium/sampling", "sampling", "NeedsSixtyFourBits"),
    ("trainium/ahead-of-time", "compiles", "WarmsUpOneBucket"),
    ("trainium/ahead-of-time-vllm", "compiles", "WarmsUpWithoutSamplerLogProbs"),
]


@pytest.fixture(autouse=True)
def without_diagnosis(monkeypatch):
    """It runs the oracle again for each likely cause, and has its own tests."""
    monkeypatch.setattr("conformance.checks.parity.diagnose", lambda *_: None)


@pytest.mark.parametrize(("scenario", "stage", "plant"), IN_THE_STATIC_TRAINER)
def test_a_fault_in_the_static_trainer(scenario, stage, plant, monkeypatch):
    # The probe would catch most of these first.
    monkeypatch.setattr("neuron_impl.trainer.probe.compare_packed", lambda *_: (64, 0))
    monkeypatch.setattr("neuron_impl.trainer.fitting.verify_on_device", lambda model, facts, *_, **__: facts)
    plant(monkeypatch)
    result = judge(CATALOGUE[scenario], NeuronSubject("eager"))
    assert (result.status, result.stage) == ("fail", stage), result.message


@pytest.mark.parametrize(
    ("scenario", "stage", "name"), [evidence(*each) if CATALOGUE[each[0]].full_only else each for each in ON_XLA]
)
def test_a_fault_on_xla(scenario, stage, name):
    result = judge(CATALOGUE[scenario], NeuronSubject("xla"), f"{Path(__file__).parents[1] / 'faulty_xla.py'}:{name}")
    assert (result.status, result.stage) == ("fail", stage), result.message
