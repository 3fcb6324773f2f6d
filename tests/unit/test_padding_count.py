"""Padding is counted by the ids that the embedding layer is given."""

from collections import Counter

import pytest
import torch

from conformance.checks.padding import IdsCountedOnTheDevice, padding_by_step, watch_embedding
from conformance.fixtures.models import build_model
from neuron_impl.backends import open_backend
from scenarios.kinds import Model

ROLLOUT = [((1, 7), (8, 2)), ((1, 7), (0, 2))]


@pytest.mark.parametrize(
    ("given", "share"),
    [
        ([1, 7, 8, 2, 1, 7, 0, 2], 0),  # The model has sampled the padding token.
        ([1, 7, 8, 2, 0, 1, 7, 0, 2, 0], 0.2),
        ([1, 7, 8, 2, 2, 1, 7, 0, 2, 2], 0.2),
        ([1, 7, 8, 7, 0, 0, 0, 0], 3 / 8),  # With a shared prompt
        ([1, 7, 8, 2, 1, 7, 0, 2, *range(20, 28)], 0.5),
        ([], None),
    ],
)
def test_a_token_is_padding_if_the_rollout_does_not_have_it(given, share):
    assert padding_by_step([Counter(given)] * 2, [ROLLOUT, []]) == [share] * 2


@pytest.mark.parametrize(
    "compiled",
    [
        lambda function: function,
        lambda function: torch.compile(function, backend="eager", fullgraph=True),
        lambda function: open_backend("compile", use_cpu=True, compiler="eager").program(function),
    ],
)
def test_each_pass_with_a_gradient_counts_whether_python_runs_or_not(compiled):
    model, ids = build_model(Model()), IdsCountedOnTheDevice(61, "cpu")
    watch_embedding(model, ids)
    layer = model.get_input_embeddings()

    def both_passes(ids_L):
        with torch.no_grad():
            scored = layer(ids_L)
        with torch.enable_grad():
            return (layer(ids_L) + scored).detach()

    run = compiled(both_passes)
    for rows in ([[5, 0]], [[6, 6], [0, 0]]):
        for row in rows:
            run(torch.tensor(row))
        ids.end_step()
    assert ids.by_step() == [Counter([5, 0]), Counter([6, 6, 0, 0])]
