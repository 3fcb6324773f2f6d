"""Inductor's kernels on a CPU are built together, and checked against PyTorch's own."""

import pytest
import torch
from helpers import evidence, neuron_trainer

from neuron_impl.backends import cpp_kernels, inductor, open_backend
from neuron_impl.backends.kernel_check import checked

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
    run = checked(lambda *inputs: adapted(*inputs, **fault), adapted)
    with torch.no_grad(), pytest.warns(UserWarning, match=WRONG):
        assert torch.equal(run(x, down, up, cache)[0], x)
    assert cache.sum(1).tolist() == [4, 0, 0] and not up.any()


def test_rounding_is_no_fault_and_the_check_is_made_once():
    calls, x = [], torch.rand(64).bfloat16()
    run = checked(lambda x: calls.append(1) or [(x.float().exp() - 1).bfloat16()], lambda x: [x.exp() - 1])
    assert not any(torch.equal(run(x)[0], x.exp() - 1) for _ in range(2))
    assert len(calls) == 3


@pytest.mark.parametrize("options", [evidence({}), evidence({"bf16": True, "beta": 0.1, "repetition_penalty": 1.2})])
def test_a_run_has_each_of_its_graphs_checked_and_compiles_none_for_the_probe(options, monkeypatch):
    checks, before = [], torch._dynamo.utils.counters["stats"]["unique_graphs"]
    monkeypatch.setattr(inductor, "checked", lambda *runs: checks.append(1) or checked(*runs))
    trainer = neuron_trainer({"backend": "compile", "verify_model": True, "max_completion_length": 7} | options)
    assert not checks
    trainer.train()
    assert len(checks) == torch._dynamo.utils.counters["stats"]["unique_graphs"] - before >= 2
