"""Inductor's kernels on a CPU are built together, and checked against PyTorch's own."""

from functools import cache

import pytest
import torch
from helpers import evidence, neuron_trainer

from conformance.fixtures.models import build_model
from neuron_impl.backends import compiled, cpp_kernels, inductor, open_backend
from neuron_impl.backends.kernel_check import CheckedGraph
from scenarios.kinds import Model

pytestmark = pytest.mark.filterwarnings("error:A graph that inductor")
WRONG = "A graph that inductor has compiled is off by"


def between_products(x, y):
    return (((x.sin() @ y).exp() + y) @ x).tanh()


def test_the_kernels_of_a_graph_take_one_run_of_the_compiler(monkeypatch):
    files, build = [], cpp_kernels.build
    monkeypatch.setattr(cpp_kernels, "build", lambda kernels: files.append(len(kernels)) or build(kernels))
    inputs = (torch.rand(2, 5, 5) / 8).unbind()
    found = open_backend("compile", use_cpu=True, verify=True).program(between_products)(*inputs)
    torch.testing.assert_close(found, between_products(*inputs))
    assert files == [3]


def test_a_graph_with_a_wrong_kernel_runs_without_it(monkeypatch):
    def with_a_fault(kernels):
        kernels[0].definition = kernels[0].definition.replace("sin(", "cos(")
        build(kernels)

    build, inputs = cpp_kernels.build, (torch.rand(2, 6, 6) / 8).unbind()
    monkeypatch.setattr(cpp_kernels, "build", with_a_fault)
    with pytest.warns(UserWarning, match=WRONG):
        found = open_backend("compile", use_cpu=True, verify=True).program(between_products)(*inputs)
    assert torch.equal(found, between_products(*inputs))


def adapted(x, down, up, cache, scale=1.0, place=0):
    cache[place] = x[0]
    return [x + scale * (x @ down @ up)]


@pytest.mark.parametrize("fault", [{"scale": 2.0}, {"scale": torch.nan}, {"place": 1}])
def test_a_fault_is_found_behind_zeros_and_in_what_is_written(fault):
    x, down, up, cache = torch.ones(2, 4), torch.ones(4, 2), torch.nn.Parameter(torch.zeros(2, 4)), torch.zeros(3, 4)
    run = CheckedGraph(lambda *inputs: adapted(*inputs, **fault), adapted, written=[3])
    with torch.no_grad(), pytest.warns(UserWarning, match=WRONG):
        assert torch.equal(run(x, down, up, cache)[0], x)
    assert cache.sum(1).tolist() == [4, 0, 0] and not up.any()


def test_a_fault_that_the_first_inputs_hide_is_found_later():
    run = CheckedGraph(lambda total, x: [total + 1.1 * x], lambda total, x: [total + x], written=[])
    zeros, small = torch.zeros(4), torch.full((4,), 1e-6)
    for _ in range(7):
        run(zeros, zeros)
    with pytest.warns(UserWarning, match="10.0%.*earlier results may be wrong"):
        assert torch.equal(run(zeros, small)[0], small)


def test_rounding_is_no_fault_and_few_calls_are_checked():
    calls, x = [], torch.rand(64).bfloat16()
    run = CheckedGraph(lambda x: calls.append(1) or [(x.float().exp() - 1).bfloat16()], lambda x: [x.exp() - 1], [])
    assert not any(torch.equal(run(x)[0], x.exp() - 1) for _ in range(100))
    assert len(calls) == 100 + 3


def test_the_check_leaves_no_trace_in_a_weight_that_is_written():
    model, backend = torch.nn.Linear(2, 1, bias=False).requires_grad_(False), open_backend("compile", True, verify=True)
    backend.follow(model)
    before = model.weight.clone()
    backend.program(lambda x: model.weight[0].sub_(x) * 2)(torch.ones(2))
    assert torch.equal(model.weight, before - 1)


def test_a_wrong_gradient_of_the_head_is_found_in_a_model_that_is_cut_by_layer(monkeypatch):
    def with_a_fault(module, examples, options):
        """In place of inductor"""
        return lambda *inputs: [1.1 * each if each.shape == head else each for each in module(*inputs)]

    def grad_norm(backend):
        trainer = neuron_trainer({"backend": backend, "max_steps": 1}, model=build_model(deep))
        trainer.train()
        return trainer.last_update.metrics["grad_norm"]

    deep = Model().but(num_hidden_layers=5)
    head = build_model(deep).lm_head.weight.shape
    monkeypatch.setattr(inductor, "compiled_by_inductor", with_a_fault)
    monkeypatch.setattr(compiled, "place_for", cache(lambda *_: []))
    with pytest.warns(UserWarning, match=WRONG):
        assert grad_norm("compile") == pytest.approx(grad_norm("eager"))


@pytest.mark.parametrize("options", [evidence({}), evidence({"bf16": True, "beta": 0.1, "repetition_penalty": 1.2})])
def test_a_run_has_each_of_its_graphs_checked_and_compiles_none_for_the_probe(options, monkeypatch):
    checks, before = [], torch._dynamo.utils.counters["stats"]["unique_graphs"]
    monkeypatch.setattr(inductor, "CheckedGraph", lambda *parts: checks.append(1) or CheckedGraph(*parts))
    options = {"backend": "compile", "max_completion_length": 7, "max_steps": 10} | options
    trainer = neuron_trainer(options, model=build_model(Model().but(num_hidden_layers=4)))
    assert not checks
    trainer.train()
    assert len(checks) == torch._dynamo.utils.counters["stats"]["unique_graphs"] - before >= 2
