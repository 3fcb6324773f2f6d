"""Both trainers on the stand-in, and the faults of placement that the suite finds there."""

import pytest
import torch
from helpers import evidence, neuron_trainer, reference_trainer, weights_of
from transformers import TrainerCallback

from conformance.checks.dispatch import judge
from conformance.fixtures.models import build_model
from conformance.subjects.neuron import NeuronSubject
from neuron_impl import kernels
from neuron_impl.backends.eager import EagerBackend
from neuron_impl.trainer.warmup import Warmup
from scenarios import CATALOGUE
from scenarios.kinds import Model

ON_THE_DEVICE = {"use_cpu": False, "bf16": False}


@pytest.mark.parametrize("trainer_of", [neuron_trainer, reference_trainer])
def test_a_seed_gives_the_tokens_and_weights_of_the_cpu_and_the_head_stays_tied(trainer_of):
    def trained(options):
        trainer = trainer_of(options | {"optim": "sgd"}, model=build_model(Model().but(tie_word_embeddings=True)))
        trainer.train()
        assert trainer.model.lm_head.weight is trainer.model.model.embed_tokens.weight
        return trainer.model

    on_device, on_cpu = trained(ON_THE_DEVICE), trained({})
    assert (on_device.device.type, on_cpu.device.type) == ("neuron", "cpu")
    torch.testing.assert_close(weights_of(on_device), weights_of(on_cpu))


def test_auto_compiles_for_neuron_says_so_and_sizes_the_cache_from_its_memory(capsys):
    trainer = neuron_trainer({"backend": "auto", "use_cpu": False, "verify_model": False})
    assert "backend='compile' on neuron:0 (a stand-in), in bf16" in capsys.readouterr().err
    assert (trainer.backend.compiler, trainer.generator.sampler.default_cache_bytes) == ("neuron", 8 << 30)


def test_auto_turns_to_eager_mode_on_the_device_for_a_model_that_has_no_static_graph():
    model = build_model(Model())
    norm = model.model.norm
    norm.forward = lambda hidden, forward=norm.forward: forward(hidden) * (hidden.sum().item() != 0)
    with pytest.warns(UserWarning, match="takes 'eager', and not 'compile'.*reads a tensor on the host"):
        trainer = neuron_trainer(ON_THE_DEVICE | {"backend": "auto"}, model=model)
    trainer.train()
    assert (trainer.backend.name, trainer.model.device.type) == ("eager", "neuron")


def test_a_gradient_that_is_not_finite_moves_nothing_though_the_fused_adamw_would_not_skip_it():
    class Overflow(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            model.lm_head.weight.grad.fill_(torch.inf)

    trainer = neuron_trainer(ON_THE_DEVICE | {"max_steps": 1}, callbacks=[Overflow()])
    before = weights_of(trainer.model)
    with pytest.warns(UserWarning, match="finite"):
        trainer.train()
    assert trainer.optimizer.fused_adamw
    assert torch.equal(weights_of(trainer.model), before)


@pytest.mark.parametrize("scenario", ["logprobs/qwen3", "offload/bytes"])
def test_what_depends_on_the_device_is_judged_there(scenario):
    result = judge(CATALOGUE[scenario], NeuronSubject("eager"), "eager")
    assert result.status == "pass", result.message


class Faulty(NeuronSubject):
    def __init__(self, backend="eager"):
        super().__init__(backend)

    def train(self, job):
        with pytest.MonkeyPatch.context() as patch:
            self.plant(job, patch)
            super().train(job)


class StaysOnTheCpu(Faulty):
    def plant(self, job, patch):
        job.device = "cpu"


class SumsOnTheHost(Faulty):
    def plant(self, job, patch):
        patch.setattr(EagerBackend, "zeros", lambda self, shape: torch.zeros(shape))


class SortsForTopP(Faulty):
    def plant(self, job, patch):
        patch.setitem(kernels.BY_DEVICE, "neuron", kernels.BY_DEVICE["cuda"])


class ReadsEveryToken(Faulty):
    def plant(self, job, patch):
        job.tuning["sampling_chunk_tokens"] = 1


class PrecompilesNoSampling(Faulty):
    def __init__(self):
        super().__init__("compile")

    def plant(self, job, patch):
        patch.setattr(Warmup, "sample", lambda self, prompt_length: None)


@pytest.mark.parametrize(
    ("subject", "scenario", "status", "message"),
    [
        (StaysOnTheCpu, "objective/one-step", "unsupported", "were on cpu, and not on neuron"),
        (StaysOnTheCpu, "graphs/one-bucket", "unsupported", "and not on neuron"),
        (SumsOnTheHost, "objective/one-step", "error", "got neuron and cpu"),
        (SortsForTopP, "graphs/one-bucket", "fail", "fallbacks aten::sort"),
        (SortsForTopP, "trainium/rules", "fail", "run on the CPU are: aten::sort"),
        (ReadsEveryToken, "graphs/one-bucket", "fail", "read the device too often"),
        evidence(PrecompilesNoSampling, "trainium/ahead-of-time", "fail", "were missed"),
    ],
)
def test_a_fault_of_placement_is_found(subject, scenario, status, message):
    result = judge(CATALOGUE[scenario], subject(), f"{__file__}:{subject.__name__}")
    assert (result.status, message in result.message) == (status, True), result.message
