"""What the design promises at 16 completions of 2,048 tokens, checked from shapes on the meta device."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, LlamaConfig

from neuron_impl import NeuronGRPOConfig
from neuron_impl.backends.eager import EagerBackend
from neuron_impl.model.policy import Policy
from neuron_impl.packing.planner import RowPlanner
from neuron_impl.parallel.layout import Placement
from neuron_impl.parallel.process_group import Ranks
from neuron_impl.sampling.cache_sizes import wave_shape
from neuron_impl.sampling.decode import Decoder
from neuron_impl.topology import Topology
from neuron_impl.training.device_batch import Packer
from neuron_impl.training.programs import Learner
from neuron_impl.types import ModelFacts, SamplingFilters, Trajectory

GROUP, PROMPT, LENGTH, VOCABULARY, HEADS, CHUNK = 16, 512, 2048, 50_021, 4, 256
SETTINGS = NeuronGRPOConfig(beta=0.1, entropy_coef=0.1, importance_sampling_level="sequence")


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen, self.alive, self.most_logits_alive = set(), weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.seen.add(tensor.shape)
                if tensor.shape[-2:] == (CHUNK, VOCABULARY):
                    self.alive.add(tensor.untyped_storage())
        self.most_logits_alive = max(self.most_logits_alive, len(self.alive))
        return result

    def largest(self, with_vocabulary):
        return max(shape.numel() for shape in self.seen if (VOCABULARY in shape) == with_vocabulary)


@pytest.fixture
def policy(monkeypatch):
    backend = EagerBackend(use_cpu=True)
    backend.device = torch.device("meta")
    monkeypatch.setattr(Policy, "precision", lambda self: torch.autocast("cpu", enabled=False))
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_key_value_heads": 2}
    with backend.device:
        model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=HEADS, **sizes))
    policy = Policy(model, Placement(Ranks(Topology()), backend), packed=True, half=None, logit_chunk_tokens=CHUNK)
    policy.placement.place(model, {})
    return policy


def shapes_of_a_gradient(policy, **options):
    trajectories = [Trajectory([5] * PROMPT, [6] * LENGTH, [True] * LENGTH, 1.0, 1.0) for _ in range(GROUP)]
    packer = Packer(RowPlanner(LENGTH, GROUP, GROUP, GROUP, **options), policy.backend, policy.placement.ranks)
    rows = packer.pack(trajectories).rows
    learner = Learner(policy, SETTINGS)
    with Shapes() as shapes:
        learner.accumulate([torch.zeros_like(weight) for weight in learner.weights], rows[0])
    return rows, shapes


def test_a_large_group_splits_over_rows_and_holds_one_chunk_of_logits(policy):
    rows, shapes = shapes_of_a_gradient(policy)
    (size,) = {len(row.packed.ids_N) for row in rows}
    assert size <= 2 * (PROMPT + LENGTH)
    assert 2 / 3 * size * len(rows) < GROUP * LENGTH
    assert shapes.largest(with_vocabulary=True) == CHUNK * VOCABULARY
    assert shapes.most_logits_alive < 12  # The temporaries of one chunk, where a row has 18 chunks or more


def test_attention_grows_with_the_row_and_not_with_its_square(policy):
    rows, shapes = shapes_of_a_gradient(policy, row_buckets=[33_280])
    assert len(rows) == 1
    assert shapes.largest(with_vocabulary=False) <= HEADS * 33_280 * (PROMPT + LENGTH + 256)


def test_the_kv_cache_holds_each_prompt_once_and_logits_for_one_token(policy):
    decoder, prompts = Decoder(policy), [[5] * PROMPT]
    wave = decoder.begin(prompts, torch.zeros(GROUP, LENGTH, 2), 1.0, 1.0)
    steps = decoder.decode(prompts, PROMPT, wave, SamplingFilters(50, 0.9), ModelFacts(True, "", 1, None, VOCABULARY))
    with Shapes() as shapes:
        next(steps)
    assert (1, 2, PROMPT, 8) in shapes.seen
    assert (GROUP, 2, PROMPT, 8) not in shapes.seen
    assert {shape.numel() // VOCABULARY for shape in shapes.seen if VOCABULARY in shape} == {GROUP, 32}  # 32: weights


@pytest.mark.parametrize(("budget", "expected"), [(10**6, (4, 16)), (70_000, (2, 16)), (20_000, (1, 8)), (1, (1, 1))])
def test_waves_fit_the_cache_budget(budget, expected):
    assert wave_shape(4, GROUP, PROMPT, LENGTH, budget) == expected
