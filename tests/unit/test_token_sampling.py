import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from neuron_impl.kernels.token_sampling import filtered_probs, sample_tokens
from neuron_impl.types import SamplingFilters

ALMOST_ONE = 1 - 2**-24


@given(
    st.integers(0, 1000),
    st.sampled_from([0.1, 0.7, 1.0, 3.0]),
    st.sampled_from([0, 1, 5, 400]),
    st.sampled_from([0.01, 0.5, 0.9, 1.0]),
    st.sampled_from([0.0, 0.05, 1.0]),
)
def test_filters_match_those_of_transformers(seed, temperature, top_k, top_p, min_p):
    logits = 3 * torch.randn(4, 300, generator=torch.Generator().manual_seed(seed))
    expected = logits.double() / temperature
    for warper in (TopKLogitsWarper(top_k or 300), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        expected = warper(None, expected)
    probs = filtered_probs(logits, torch.tensor([temperature]), SamplingFilters(top_k, top_p, min_p))
    torch.testing.assert_close(probs / probs.sum(-1, keepdim=True), expected.softmax(-1).float())


def test_a_grid_of_uniforms_gives_each_token_its_probability():
    probs = torch.tensor([1.0, 0, 3, 0, 0, 0, 2, 1, 1])
    marks = (torch.arange(64) + 0.5) / 64
    tokens = sample_tokens(probs.expand(64 * 64, -1), torch.cartesian_prod(marks, marks))
    assert (torch.bincount(tokens, minlength=9) / 512).tolist() == probs.tolist()


@pytest.mark.parametrize("mark", [0.0, ALMOST_ONE])
def test_the_ends_of_the_range_never_pick_a_token_of_zero_probability(mark):
    probs = torch.rand(200, 1000, generator=torch.Generator().manual_seed(0))
    probs[:, :100] = probs[:, -100:] = 0
    assert sample_tokens(probs, torch.full((200, 2), mark)).unique().tolist() == [899 if mark else 100]


def test_a_rare_token_after_a_likely_one_can_be_sampled():
    probs = torch.full((1, 150_000), 1e-9)
    probs[0, 0] = 1
    assert sample_tokens(probs, torch.tensor([[1 - 1e-5, 0.5]])).item() > 100_000
