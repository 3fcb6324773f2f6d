"""A traced graph gives what its function does, also on other inputs."""

from copy import deepcopy

import pytest
import torch
from torch.fx import GraphModule

from neuron_impl.backends import NotStaticError, tracer

TABLE = torch.tensor([1.0, 2, 3])


def written_through_a_view(x):
    doubled = 2 * x
    doubled[1:, :2].mul_(x[0, :2])
    return doubled


def with_its_gradient(function):
    return lambda x: torch.autograd.grad(function(x.requires_grad_()).square().sum(), x)[0]


def scaled_by_a_number_of_its_own(x):
    return x * (torch.tensor(4.0).sqrt().item() + torch.tensor([3]).tolist()[0])


def added_to_a_literal(x):
    return torch.tensor([1.0, 2, 3]).add_(x[0])


def read_after_its_base_was_written(x):
    number = torch.tensor([1.0])
    view = number[0]
    number.add_(x.sum())
    return x * view.item()


def beside_a_twin_that_is_transposed(x):
    doubled = 2 * x
    return doubled @ doubled.detach().t_()


def read_after_a_part_was_written(x):
    number = torch.tensor([1.0])
    number.split(1)[0].add_(x.sum())
    return x * number.item()


FUNCTIONS = [
    beside_a_twin_that_is_transposed,
    lambda x: deepcopy(2 * x).add_(x),
    written_through_a_view,
    with_its_gradient(written_through_a_view),
    with_its_gradient(lambda x: x.max(1).values * x.split(1, 1)[2][:, 0]),
    lambda x: (2 * x).transpose_(0, 1).unsqueeze_(0).flatten(),
    lambda x: torch.stack([(x.long() * 1).sum(), (x.long() * 1.0).mean()]),
    lambda x: x * TABLE,
    scaled_by_a_number_of_its_own,
    added_to_a_literal,
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_graph_gives_what_the_function_does(function):
    graph, constants = tracer.traced(lambda x: [function(x)], [torch.zeros(2, 3)])
    for seed in range(2):
        x = 5 * torch.rand(2, 3, generator=torch.Generator().manual_seed(seed))
        assert torch.equal(GraphModule(torch.nn.Module(), graph)(x.clone(), *constants)[0], function(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: bool(x.sum()),
        lambda x: x.equal(x),
        lambda x: f"{x.sum():.2f}",
        read_after_its_base_was_written,
        read_after_a_part_was_written,
    ],
)
def test_a_read_of_the_data_is_refused(function):
    with pytest.raises(NotStaticError, match="reads a tensor on the host"):
        tracer.traced(function, [torch.ones(3)])


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: setattr(x, "data", 2 * x), r"\.data"),
        (lambda x: TABLE.unsqueeze_(0), "outlives"),
        (lambda x: torch.neg(x, out=x.new_empty(0)), "resizes"),
    ],
)
def test_a_change_that_a_graph_cannot_hold_is_refused(function, cause):
    with pytest.raises(NotStaticError, match=cause):
        tracer.traced(function, [torch.ones(3)])


def test_a_tensor_that_is_kept_from_another_trace_is_refused():
    kept = []
    tracer.traced(kept.append, [torch.ones(3)])
    with pytest.raises(NotStaticError, match="keeps a tensor"):
        tracer.traced(lambda x: [x + kept[0]], [torch.ones(3)])


def test_the_shapes_of_like_layers_are_worked_out_once(monkeypatch):
    asked, results_of = [], tracer.Tracer.results_of
    monkeypatch.setattr(tracer.Tracer, "results_of", lambda *args: asked.append(1) or results_of(*args))
    counts = []
    for depth in (3, 9):
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(depth)))
        weights, asked[:] = list(model.parameters()), []
        tracer.traced(lambda x, m=model, w=weights: torch.autograd.grad(m(x).sum(), w), [torch.ones(2, 4)], weights)
        counts.append(len(asked))
    assert counts[0] == counts[1] > 0
