"""The XLA back end and the masked statistics, on the real device."""

import os
import subprocess
import sys
from math import nan, sqrt
from unittest.mock import patch

import pytest
import torch
from helpers import ROWS, evidence, neuron_trainer, weights_of
from on_ranks import run_memory_benchmark, sample_into_a_wide_cache
from peft import LoraConfig, PeftModel
from torch_xla import _XLAC
from transformers import AutoModelForCausalLM, TrainerCallback

from conformance.checks.offloading import temporary_bytes
from conformance.fixtures.models import build_model
from conformance.launch.processes import run_in_processes
from conformance.trainium.counters import compile_count
from neuron_impl import ops
from neuron_impl.backends import NotStaticError, open_backend
from scenarios.kinds import Model


@pytest.fixture
def xla():
    return open_backend("xla", use_cpu=True)


def test_building_a_config_touches_no_device(monkeypatch):
    monkeypatch.delenv("USE_TORCH_XLA")
    script = """
import accelerate, torch_xla
from neuron_impl import NeuronGRPOConfig
config = NeuronGRPOConfig(bf16=True)
config.to_json_string(), repr(config), config.should_save, config.train_batch_size
assert not accelerate.PartialState._shared_state
assert not torch_xla._XLAC._xla_runtime_is_initialized()
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_masked_statistics_stay_on_the_device(xla):
    def statistics(values, mask):
        functions = (ops.masked_mean, ops.masked_min, ops.masked_max, ops.masked_std)
        return [*(function(values, mask) for function in functions), ops.pad_to(values[:1, :2], 2, dim=0, value=9)]

    values = torch.tensor([[-1.0, -3, nan], [nan, 5, 1e30], [1, 2, 3]])
    mask = torch.tensor([[True, True, False], [False, True, False], [False] * 3])
    # A program refuses any fallback or read.
    *found, padded = xla.download(xla.program(statistics)(*xla.upload((values, mask))))
    torch.testing.assert_close(torch.stack(found), torch.tensor([[-2, 5, 0], [-3, 5, 0], [-1, 5, 0], [sqrt(2), 0, 0]]))
    assert padded.tolist() == [[-1, -3], [9, 9]]


def test_padding_never_crops():
    with pytest.raises(ValueError, match="axis of 3 to 2"):
        ops.pad_to(torch.zeros(3), 2)


@pytest.mark.parametrize("function", [lambda x: x * x.sum().item(), lambda x: x.nansum()[None], lambda x: x[x > 0] * 2])
def test_a_program_that_leaves_the_device_is_refused(xla, function):
    with pytest.raises(NotStaticError):
        xla.program(function)(xla.upload(torch.ones(3)))


def test_a_replay_reads_the_weights_as_they_are_now(xla):
    model = torch.nn.Linear(1, 1, bias=False).to(xla.device).requires_grad_(False)
    xla.follow(model)
    program, x = xla.program(model), xla.upload(torch.full((1, 1), 2.0))
    program(x)
    model.weight.data = xla.upload(torch.full((1, 1), 3.0))
    assert xla.download(program(x)).item() == 6
    model.weight.mul_(5)
    assert xla.download(program(x)).item() == 30


def test_the_output_of_a_running_program_is_not_frozen_into_the_next(xla):
    for size in range(3, 11):  # It is a race, which one try may win.
        first = xla.program(lambda x, size=size: (x @ x, x.new_zeros(size)))
        second = xla.program(lambda x: x + 2)
        _, zeros = first(xla.upload(torch.ones(300, 300)))
        assert xla.download(second(second(zeros))).tolist() == [4] * size


def test_inputs_that_share_a_buffer_are_refused(xla):
    x = xla.upload(torch.ones(2))
    with pytest.raises(RuntimeError, match="share one buffer"):
        xla.program(torch.add)(x, x)


def test_a_callback_can_change_gradients_and_the_learning_rate():
    class Halving(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, optimizer, **__):
            optimizer.param_groups[0]["lr"] = 0.02
            for weight in model.parameters():
                weight.grad.mul_(0.5)

    options = {"backend": "xla", "optim": "sgd", "max_grad_norm": 0.0, "lr_scheduler_type": "constant"}
    plain, changed = neuron_trainer(options), neuron_trainer(options, callbacks=[Halving()])
    plain.train()
    changed.train()
    torch.testing.assert_close(weights_of(changed.model), weights_of(plain.model))


def test_no_graph_of_a_run_holds_a_sort(monkeypatch):
    graphs, compile_graph = [], _XLAC._xla_warm_up_cache

    def noted(outputs, devices):
        graphs.append(_XLAC._get_xla_tensors_hlo(outputs))
        compile_graph(outputs, devices)

    monkeypatch.setattr(_XLAC, "_xla_warm_up_cache", noted)
    options = {"top_k": 5, "top_p": 0.9, "min_p": 0.1, "beta": 0.1, "top_entropy_quantile": 0.3, "entropy_coef": 0.1}
    neuron_trainer(options | {"backend": "xla", "importance_sampling_level": "sequence", "max_steps": 1}).train()
    assert len(graphs) == 6  # With the probe's
    assert not [graph for graph in graphs if " sort(" in graph or "TopK" in graph]
    assert " sort(" in _XLAC._get_xla_tensors_hlo([torch.ones(9, device="xla").topk(2).values])


def test_the_compiled_graph_holds_a_chunk_of_logits_and_not_all():
    def peak(chunk):
        return run_in_processes(run_memory_benchmark, ("--logit_chunk_tokens", chunk), [{}])[0]

    assert 0 < peak("256") < peak("4096") / 2


def test_decoding_copies_no_cache(tmp_path):
    flags = f"{os.environ['XLA_FLAGS']} --xla_dump_to={tmp_path} --xla_dump_hlo_as_text"
    (bytes_of_one_layers_keys,) = run_in_processes(sample_into_a_wide_cache, (), [{"XLA_FLAGS": flags}])
    assert 0 < temporary_bytes(max(tmp_path.glob("*buffer-assignment.txt"))) < bytes_of_one_layers_keys / 2


def flags_after_a_program(capability, cores):
    with (
        patch("torch.backends.cpu.get_cpu_capability", lambda: capability),
        patch("os.sched_getaffinity", lambda _: set(range(cores))),
    ):
        before, backend = os.environ["XLA_FLAGS"], open_backend("xla", use_cpu=True)
    backend.program(torch.neg)(backend.zeros([1]))
    return before, os.environ["XLA_FLAGS"]


@pytest.mark.parametrize(
    ("capability", "cores", "given", "is_off"),
    [
        ("AVX2", 2, "", True),
        ("AVX2", 2, "--xla_cpu_use_xnnpack=true", False),
        ("AVX2", 1, "", False),
        ("AVX512", 2, "", False),
    ],
)
def test_xnnpack_is_off_only_where_it_is_slower_and_not_asked_for(capability, cores, given, is_off, tmp_path):
    flags = f"{os.environ['XLA_FLAGS']} --xla_dump_to={tmp_path} {given}"
    ((before, after),) = run_in_processes(flags_after_a_program, (capability, cores), [{"XLA_FLAGS": flags}])
    assert ("xla_cpu_use_xnnpack: false" in max(tmp_path.glob("*.debug_options")).read_text()) == is_off
    assert after == before


@pytest.mark.parametrize(
    ("given", "is_off"), [("", True), evidence("--xla_backend_extra_options=xla_cpu_disable_slp_vectorizer", False)]
)
def test_loops_are_not_unrolled_unless_the_user_has_options_of_their_own(given, is_off, tmp_path):
    flags = f"{os.environ['XLA_FLAGS']} --xla_dump_to={tmp_path} {given}"
    run_in_processes(flags_after_a_program, ("AVX2", 2), [{"XLA_FLAGS": flags}])
    assert ("xla_cpu_disable_loop_unrolling" in max(tmp_path.glob("*.debug_options")).read_text()) == is_off


def test_switching_the_adapter_or_a_filter_reaches_the_graphs():
    def entropies(backend):
        trainer = neuron_trainer(
            {"backend": backend, "learning_rate": 0.1}, peft_config=LoraConfig(task_type="CAUSAL_LM")
        )

        def entropy():
            return trainer.evaluate(ROWS[:2])["eval_entropy"]

        with trainer.model.disable_adapter():
            base = entropy()
        trainer.train()
        trained = entropy()
        with trainer.model.disable_adapter():
            assert entropy() == base
        trainer.top_k = 1
        return base, trained, entropy()

    expected = entropies("eager")
    assert len({round(value, 2) for value in expected}) == 3
    assert entropies("xla") == pytest.approx(expected, rel=1e-3)


def test_the_usual_endings_of_a_script_work(tmp_path):
    trainer = neuron_trainer(
        {"backend": "xla", "output_dir": str(tmp_path)}, peft_config=LoraConfig(task_type="CAUSAL_LM")
    )
    metrics = trainer.train().metrics
    trainer.accelerator.print("done")
    trainer.log_metrics("train", metrics)
    trainer.save_metrics("train", metrics)
    trainer.save_state()
    assert {path.name for path in tmp_path.iterdir()} == {
        "train_results.json",
        "all_results.json",
        "trainer_state.json",
    }

    trainer.model.save_pretrained(tmp_path / "adapter")
    trainer.model.merge_and_unload().save_pretrained(tmp_path / "merged")
    expected = PeftModel.from_pretrained(build_model(Model()), tmp_path / "adapter").merge_and_unload()
    torch.testing.assert_close(
        weights_of(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), weights_of(expected)
    )
    assert not torch.equal(weights_of(expected), weights_of(build_model(Model())))


def test_lazy_tensors_give_the_update_of_a_replay_and_settle_on_their_graphs():
    def trained(replay):
        counts, counter = [], TrainerCallback()
        counter.on_step_end = lambda *_, **__: counts.append(compile_count())
        options = {"backend": "xla", "xla_replay": replay, "max_steps": 4, "beta": 0.1, "verify_model": False}
        trainer = neuron_trainer(options | {"adam_epsilon": 1e-3}, callbacks=[counter])
        assert trainer.backend.replays == replay
        trainer.train()
        assert counts[-1] == counts[1]
        return weights_of(trainer.model)

    torch.testing.assert_close(trained(replay=False), trained(replay=True))


def test_auto_takes_eager_mode_on_a_cpu_though_xla_is_installed(capsys):
    assert neuron_trainer({"backend": "auto"}).backend.name == "eager"
    assert "Training with backend='eager' on the CPU, in fp32." in capsys.readouterr().err
