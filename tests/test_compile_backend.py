"""The compile back end. `grpo-check compile` runs the whole catalogue, which takes too long for CI."""

import pytest
import torch
from helpers import neuron_trainer

from conformance.judging import judge
from conformance.subjects.neuron import NeuronSubject
from conformance.variables import COMPILER_VARIABLE
from neuron_impl.backends import NotStaticError, open_backend
from scenarios import CATALOGUE


@pytest.mark.parametrize("scenario", ["objective/dapo", "graphs/one-bucket"])
def test_the_trainer_conforms_under_dynamo(scenario, monkeypatch):
    monkeypatch.setenv(COMPILER_VARIABLE, "eager")
    result = judge(CATALOGUE[scenario], NeuronSubject("compile"), "compile")
    assert result.status == "pass", result.message


def test_a_program_compiles_once_for_each_shape_and_reads_the_weights_as_they_are_now():
    @torch._dynamo.register_backend
    def counting(graph, inputs):
        graphs.append(graph)
        return graph.forward

    graphs, backend = [], open_backend("compile", use_cpu=True, compiler="counting")
    model = torch.nn.Linear(1, 1, bias=False)
    backend.follow(model)
    program = backend.program(lambda x: torch.autograd.grad((model(x) ** 2).sum() * torch.tensor([0.5]), model.weight))
    for weight, rows in ((3.0, 1), (5.0, 1), (7.0, 2)):
        model.weight.data = torch.full((1, 1), weight)
        assert program(torch.full((rows, 1), 2.0))[0].item() == 4 * rows * weight
    assert len(graphs) == 2


@pytest.mark.parametrize("function", [lambda x: x * x.sum().item(), lambda x: x.nonzero(), lambda x: x[x > 0] * 2])
def test_a_program_that_depends_on_its_data_is_refused(function):
    with pytest.raises(NotStaticError):
        open_backend("compile", use_cpu=True).program(function)(torch.ones(3))


def test_an_unknown_compiler_is_named():
    with pytest.raises(ValueError, match=r"compiler='neuron' is not known.*inductor"):
        neuron_trainer({"backend": "compile", "compiler": "neuron"})
