"""The compile back end. `grpo-check compile` runs the whole catalogue, which takes too long for CI."""

import pytest
import torch
from helpers import evidence, neuron_trainer
from torch._inductor.codegen.cpp import TilingSelect

from conformance.api.settings import Settings
from conformance.checks.dispatch import judge
from conformance.fixtures.models import build_model
from conformance.subjects.neuron import NeuronSubject
from neuron_impl.backends import NotStaticError, open_backend
from neuron_impl.backends.inductor import safe_vectors
from scenarios import CATALOGUE
from scenarios.kinds import Model


@pytest.mark.parametrize("scenario", [evidence("objective/dapo"), "graphs/one-bucket"])
def test_the_trainer_conforms_under_dynamo(scenario, monkeypatch):
    monkeypatch.setenv(*Settings(compiler="eager").as_environment().popitem())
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


def test_a_tensor_that_was_first_given_twice_is_still_two_inputs():
    program = open_backend("compile", use_cpu=True, compiler="eager").program(lambda x, y: x - 2 * y)
    ones = torch.ones(1)
    assert [program(ones, other).item() for other in (ones, 5 * ones)] == [-1, -9]


def test_a_change_to_the_models_config_reaches_the_graphs_and_saving_does_not(tmp_path):
    model, backend = build_model(Model()), open_backend("compile", use_cpu=True, compiler="eager")
    program, found = backend.program(lambda x: x * model.config.rms_norm_eps), []
    for change in (
        lambda: None,
        lambda: model.save_pretrained(tmp_path),
        lambda: model.config.update({"rms_norm_eps": 2.0}),
    ):
        change()
        backend.follow(model)
        found.append((backend.model_version, program(torch.ones(1)).item() == 2))
    assert found == [(0, False), (0, False), (1, True)]


@pytest.mark.parametrize("name", ["compile", "xla"])
def test_a_function_that_is_replaced_on_a_module_reaches_the_graphs(name):
    model, backend = torch.nn.Module(), open_backend(name, use_cpu=True, compiler="eager")
    program, found = backend.program(lambda x: model.activation(x)), []
    for make in (lambda: torch.neg, lambda: lambda x: 2 * x, lambda: lambda x: 3 * x, lambda: torch.neg):
        model.activation = None  # Frees the last, whose address the next may then get
        model.activation = make()
        backend.follow(model)
        found.append((backend.model_version, backend.download([program(backend.upload(torch.ones(1)))])[0].item()))
    assert found == [(0, -1), (1, 2), (2, 3), (0, -1)]


def test_a_method_that_is_set_again_needs_no_new_graph():
    model, backend = torch.nn.Identity(), open_backend("compile", use_cpu=True, compiler="eager")
    for _ in range(2):
        model.alias = model.forward
        backend.follow(model)
    assert backend.model_version == 0


@pytest.mark.parametrize(("level", "expected"), [(0, ([], [])), (1, ([8], [1]))])
def test_inductor_vectorises_only_the_loop_just_outside_a_reduction(level, expected, monkeypatch):
    monkeypatch.setattr(TilingSelect, "select_tiling", lambda *_: ([8], [level]))
    with safe_vectors():
        assert TilingSelect().select_tiling([], [((19, 30), (30,))]) == expected


def test_inductor_sums_a_transposed_tensor_whose_rows_do_not_fill_a_vector():
    def chosen_stretches(values, chosen):
        is_chosen = torch.arange(30) == chosen[:, None]
        return torch.where(is_chosen[..., None], values.T.unflatten(1, (30, 30)), 0).sum(1)

    inputs = torch.arange(900.0 * 19).view(900, 19), torch.arange(19)
    found = open_backend("compile", use_cpu=True).program(chosen_stretches)(*inputs)
    assert torch.equal(found, chosen_stretches(*inputs))


def test_a_missing_cpp_compiler_is_named_at_once():
    with torch._inductor.config.patch({"cpp.cxx": ("/no/such/compiler",)}), pytest.raises(ValueError, match=r"g\+\+"):
        open_backend("compile", use_cpu=True)


def test_an_unknown_compiler_is_named():
    with pytest.raises(ValueError, match=r"compiler='neuron' is not known.*inductor"):
        neuron_trainer({"backend": "compile", "compiler": "neuron"})


def test_a_compiler_that_auto_would_ignore_is_refused():
    with pytest.raises(ValueError, match="needs backend='compile'"):
        neuron_trainer({"backend": "auto", "compiler": "aot_eager"})
