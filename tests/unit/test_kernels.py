"""PyTorch's fused kernels against the static forms. A GPU's are run on the CPU, or for their shapes alone."""

from dataclasses import replace

import pytest
import torch
from helpers import neuron_trainer, weights_of
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.memory_from_shapes import GIB, QWEN, peaks
from neuron_impl import kernels
from neuron_impl.kernels import BY_DEVICE, STATIC
from neuron_impl.kernels.attention import AttentionRule
from neuron_impl.kernels.token_sampling import filtered_probs
from neuron_impl.model import attention
from neuron_impl.packing.buckets import RowShape
from neuron_impl.packing.pack import build_row, plan_rows
from neuron_impl.sampling import prefill
from neuron_impl.types import SamplingFilters

CUDA = BY_DEVICE["cuda"]


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize(("block", "history"), [(96, 0), (8, 0), (8, 20), (8, 48)])
def test_a_long_row_has_the_values_and_gradients_of_the_static_form(block, history, softcap, monkeypatch):
    prompts, completions = [[1] * 9] * 4 + [[2] * 5] * 4, [[3] * length for length in (12, 1, 7, 11, 9, 12, 3, 8)]
    shape = RowShape(96, 96, block, history)
    (plan,) = plan_rows(prompts, completions, shape)
    layout = attention.PackedLayout(build_row(plan, prompts, completions, shape))
    rule = AttentionRule(lambda batch, head, query, key: (key <= query) & (key > query - 15), 0.5, softcap, None)
    states = [random(1, heads, 96, 8, seed=seed).float().requires_grad_() for seed, heads in enumerate((6, 2, 2))]
    monkeypatch.setattr(attention, "LONGEST_ROW_KEPT", 32)
    monkeypatch.setattr(kernels, "STORED_SCORES_BLOCK", 16)

    def results(chosen):
        monkeypatch.setitem(BY_DEVICE, "cpu", chosen)
        output = layout.attend(rule, *states)[:, :, : plan.tokens]
        return output, *torch.autograd.grad((output * random(*output.shape)).sum(), states)

    torch.testing.assert_close(results(replace(CUDA, query_block=20)), results(STATIC))


@pytest.mark.parametrize("entropy_gradient", [False, True])
def test_log_probs_agree_where_the_model_rules_tokens_out(entropy_gradient):
    logits = (5 * random(4, 50)).index_fill(1, torch.tensor([3, 7]), -torch.inf).requires_grad_()

    def results(chosen):
        values = chosen.log_probs_and_entropy(logits, torch.tensor([0, 9, 9, 49]), entropy_gradient)
        return values, *torch.autograd.grad((values * random(2, 4)).sum(), logits)

    torch.testing.assert_close(results(CUDA), results(STATIC))


@given(st.integers(0, 99), st.sampled_from([0, 1, 7, 400]), st.sampled_from([0.01, 0.6, 0.97, 1.0]), st.booleans())
def test_a_sort_keeps_the_tokens_that_bisection_keeps(seed, top_k, top_p, has_ties):
    logits = 3 * random(4, 300, seed=seed).float()
    arguments = logits.round() if has_ties else logits, torch.tensor([0.8]), SamplingFilters(top_k, top_p)
    assert torch.equal(filtered_probs(*arguments, CUDA.cut_offs), filtered_probs(*arguments, STATIC.cut_offs))


@pytest.mark.parametrize("leading", [(6,), (2, 3)])
def test_a_gpu_scores_a_16_bit_cache_in_fp32(leading):
    queries, keys = (torch.empty(*leading, rows, 8, dtype=torch.bfloat16, device="meta") for rows in (4, 50))
    scores = CUDA.cache_scores(queries, keys)
    assert (scores.shape, scores.dtype) == ((*leading, 4, 50), torch.float32)


def test_a_run_with_a_gpus_kernels_is_the_run_with_the_static_ones(monkeypatch):
    def trained(chosen):
        monkeypatch.setitem(BY_DEVICE, "cpu", chosen)
        options = {"top_k": 30, "top_p": 0.9, "weight_decay": 0.5, "max_grad_norm": 0.01, "adam_epsilon": 1e-4}
        trainer = neuron_trainer(options | {"max_steps": 3})
        trainer.train()
        assert bool(trainer.optimizer.fused_adamw) == (chosen is CUDA)
        return [each.completion_ids for each in trainer.last_update.samples], weights_of(trainer.model)

    static_tokens, static_weights = trained(STATIC)
    monkeypatch.setattr(prefill, "PREFILL_TOKENS", 16)  # A prompt at a time
    tokens, weights = trained(CUDA)
    assert tokens == static_tokens
    torch.testing.assert_close(weights, static_weights, atol=1e-6, rtol=0)


def test_the_memory_of_a_backward_pass_is_linear_in_the_length(monkeypatch):
    narrow = QWEN | {"num_hidden_layers": 1, "hidden_size": 224, "intermediate_size": 64, "vocab_size": 64}

    def growth():
        short, long = (peaks(narrow, length, 40 * GIB, logit_chunk_tokens=1 << 20) for length in (2000, 8000))
        return (long.backward / long.row_tokens) / (short.backward / short.row_tokens)

    assert growth() < 1.05
    monkeypatch.setattr(attention, "LONGEST_ROW_KEPT", 1 << 30)
    assert growth() > 1.5


@pytest.mark.evidence
def test_qwen_7b_with_completions_of_16000_tokens_fits_in_40_gib():
    found = peaks(QWEN, 16000, 40 * GIB)
    assert max(found.backward, found.sampling) < 40 * GIB
    assert found.estimate == pytest.approx(found.backward, rel=0.1)
