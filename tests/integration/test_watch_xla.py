"""`watch_xla`, each time in a process that has compiled nothing, and the graphs of a model that is not loaded."""

import inspect
import os
import re
import sys

import pytest
import torch
from transformers import AutoConfig

from conformance.api.results import Crash
from conformance.launch.processes import run_in_processes
from conformance.trainium import enable, watch_xla
from conformance.trainium.hlo import Graph
from conformance.trainium.sizes import size_of
from grpo_cli.train import main

COMPILER = f"""#!{sys.executable}
import sys
graph = open(sys.argv[2], "rb").read()
assert graph.startswith(b"\\n") and graph[2:].startswith(b"SyncTensorsGraph"), "This is no HloModuleProto."
if b"tanh" in graph:
    sys.exit("[ERROR] [NCC_EUOC002] No such operator")
open(sys.argv[-1], "w")
"""


def in_new_process(function, *arguments, **environment):
    return run_in_processes(function, arguments, [environment])[0]


def careless_code():
    import torch_xla

    with watch_xla() as watch:
        for length, scale in ((3, 0.5), (4, 0.5), (4, 0.25), (4, 1.0)):
            (torch.ones(length).to("xla").sin() * scale).cos().cpu()
        torch.ones(5).to("xla").nansum()
        kept = torch.nn.functional.softmax(torch.ones(5).to("xla"), 0).topk(2).values  # The sort
        pooled = torch.nn.functional.conv_transpose2d(
            kept.view(1, 1, 1, 2), kept.view(1, 1, 2, 1), stride=2, dilation=2
        )
    with watch_xla() as clean:
        (pooled * 3).cpu()
        torch_xla.sync()
    clean.check(most_compiles=1)
    watch.check(allow=("aten::nansum", "EVRF029", "EVRF010"))
    with pytest.raises(AssertionError, match="NCC_EVRF029"):
        watch.check(allow=("aten::nansum",))
    return watch.compiles, watch.fallbacks, watch.recompiles, watch.violations


def line_of(text):
    lines, first = inspect.getsourcelines(careless_code)
    return f"{__file__}:{first + next(n for n, line in enumerate(lines) if text in line)}"


def test_compiles_fallbacks_and_violations_come_with_their_causes_and_lines():
    compiles, fallbacks, recompiles, found = in_new_process(careless_code)
    assert (compiles, fallbacks) == (4, {"aten::nansum": 1})
    assert f"{line_of('.sin()')} takes an input of f32[4] where it took an input of f32[3]" in recompiles[0]
    assert "takes the constant 1 where it took an input of f32[]" in recompiles[1]
    assert len(recompiles) == 2
    assert {(each.code, each.level, each.source) for each in found} == {
        ("EVRF029", "warning", line_of("The sort")),
        ("EVRF010", "error", line_of("conv_transpose2d")),
    }


def too_late():
    torch.ones(2).to("xla").sin().cpu()
    enable()


def test_a_watch_that_could_see_nothing_says_so():
    with pytest.raises(Crash, match="before any other XLA code"):
        in_new_process(too_late)


def compiled():
    with watch_xla() as watch:
        torch.ones(2).to("xla").sin().cpu()
        torch.ones(2).to("xla").tanh().cpu()
    return [(each.code, each.text, each.operation) for each in watch.violations]


def test_each_graph_goes_to_a_compiler_on_the_path(tmp_path):
    (tmp_path / "neuronx-cc").write_text(COMPILER)
    (tmp_path / "neuronx-cc").chmod(0o755)
    assert in_new_process(compiled, PATH=f"{tmp_path}:{os.environ['PATH']}") == [
        ("EUOC002", "No such operator", "graph 2")
    ]


def run_pytest(folder):
    return int(pytest.main([str(folder), "-p", "no:cacheprovider", f"--rootdir={folder}", "-c", os.devnull]))


def test_the_fixture_works_after_another_test_has_compiled(tmp_path):
    (tmp_path / "test_port.py").write_text(
        "import torch, torch_xla\n"
        "def test_first():\n    assert torch.ones(2).to('xla').exp().cpu()[0] > 2\n"
        "def test_watched(watch_xla):\n"
        "    with watch_xla() as watch:\n        torch.ones(2).to('xla').sort()[0].cpu()\n"
        "    assert [each.code for each in watch.violations] == ['EVRF029']\n"
    )
    assert in_new_process(run_pytest, tmp_path) == 0


def estimate_and_truth():
    folder = enable()
    with watch_xla() as watch:
        weights = [torch.ones(256, 256).to("xla").requires_grad_() for _ in range(6)]
        hidden = torch.ones(4096, 256).to("xla")
        for weight in weights:
            hidden = (hidden @ weight).tanh()
        gradients = torch.autograd.grad(hidden.sum(), weights)
        del hidden
    assigned = next(folder.glob("*buffer-assignment.txt")).read_text()
    return (
        size_of(watch.graphs[0]),
        sum(map(int, re.findall(r"size (\d+), [^\n]*preallocated-temp", assigned))),
        len(gradients),
    )


def test_the_estimate_of_a_graphs_memory_is_near_xlas_own():
    size, truth, count = in_new_process(estimate_and_truth)
    assert (size.input_bytes, size.output_bytes) == (4 * 256 * (4096 + count * 256), 4 * 256 * 256 * count)
    assert truth / 2 < size.working_bytes < truth * 2


@pytest.fixture
def wide_model(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 65536, "num_attention_heads": 64, "num_key_value_heads": 8}
    AutoConfig.for_model("qwen3", num_hidden_layers=1, **sizes).save_pretrained(tmp_path)
    return str(tmp_path)


def test_a_model_too_large_for_a_core_is_told_from_one_that_is_split(wide_model, capsys):
    flags = ["--model", wide_model, "--dry_run", "--target", "trn1", "--lora_r", "8", "--top_p", "0.9", "--beta", "0.1"]
    assert in_new_process(main, flags) == 1
    assert "The gradient may not fit a core" in capsys.readouterr().out
    split = ["--devices", "8", "--tensor_parallel_size", "8", "--model_init_kwargs", '{"dtype": "bfloat16"}']
    assert in_new_process(main, [*flags, *split]) == 0
    assert "No graph breaks a published rule" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "collectives"),
    [
        ({"tensor_parallel_size": 2}, {("all-reduce", "{{0,1},{2,3}}"), ("all-reduce", "{{0,2},{1,3}}")}),
        ({"zero1": True}, {("all-reduce", "{{0,1,2,3}}"), ("all-gather", "{{0,1,2,3}}")}),
        ({"fsdp": True}, {(name, "{{0,1,2,3}}") for name in ("all-reduce", "all-gather", "reduce-scatter")}),
    ],
)
def test_the_replica_style_has_clean_graphs_with_the_right_groups(options, collectives, tmp_path, monkeypatch):
    from conformance.fixtures.models import build_model
    from conformance.trainium import violations
    from neuron_impl import NeuronGRPOConfig
    from neuron_impl.dry_run.graphs import graphs_of
    from scenarios.kinds import Model

    monkeypatch.setenv("WORLD_SIZE", "4")
    config = NeuronGRPOConfig(max_completion_length=8, top_k=5, **options)
    graphs = [Graph(text) for _, text, _ in graphs_of(build_model(Model("qwen3")).to("meta"), config, 12, bf16=True)]
    found = re.findall(r" (all-\w+|reduce-scatter)\(.*replica_groups=(\{\{.*?\}\})", "".join(g.text for g in graphs))
    assert set(found) == collectives
    assert not [each for graph in graphs for each in violations(graph)]
