"""Which models are packed, which take the plain path, and which are refused."""

import pytest
import torch
from helpers import neuron_trainer
from peft import PromptTuningConfig

from conformance.checks.dispatch import judge
from conformance.fixtures.models import build_model
from conformance.subjects.neuron import NeuronSubject
from neuron_impl.kernels import attention
from neuron_impl.trainer.probe import probe
from scenarios.kinds import Model, Parity
from scenarios.runs import BASE, FAMILIES


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "gemma3_text", "gpt2"])
def test_the_common_families_are_packed(family):
    facts = probe(build_model(FAMILIES.get(family, Model(family))), value_bytes=4)
    assert facts.packed, facts.reason


def test_a_recurrent_layer_takes_the_plain_path_and_says_so():
    with pytest.warns(UserWarning, match="unpacked"):
        assert not neuron_trainer(model=build_model(FAMILIES["lfm2"])).facts.packed


def test_a_plain_model_with_few_positions_is_not_padded_past_them(monkeypatch):
    monkeypatch.setattr("neuron_impl.trainer.probe.compare_packed", lambda *_: 0)
    model = Model("gpt2").but(max_position_embeddings=23)
    assert judge(Parity("", "", BASE.but(model=model), {}), NeuronSubject("eager")).status == "pass"
    assert neuron_trainer({"max_completion_length": 14}, model=build_model(model)).train().global_step == 2


def test_the_probe_reaches_past_a_window_of_thousands(monkeypatch):
    model = build_model(Model("mistral").but(sliding_window=4096))
    assert probe(model, value_bytes=4).packed
    monkeypatch.setattr(attention.AttentionRule, "is_visible", lambda self, query, key: key <= query)
    assert not probe(model, value_bytes=4).packed
    assert model.config.sliding_window == 4096


def test_a_model_whose_forward_does_more_than_decoder_and_head_is_not_packed():
    model = build_model(Model())
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output + 1e-5 * output.cumsum(1))
    assert "differ" in probe(model, value_bytes=4).reason


def test_a_model_that_sees_later_tokens_is_refused():
    with pytest.raises(ValueError, match="BertLMHeadModel is not causal"):
        neuron_trainer(model=build_model(Model("bert")))


def test_a_model_that_reads_the_device_is_refused_on_xla_only():
    def reading():
        model = build_model(Model())
        model.model.norm.register_forward_hook(lambda module, inputs, output: output if output.sum() < 1e9 else -output)
        return model

    assert neuron_trainer(model=reading()).train().global_step == 2
    with pytest.raises(ValueError, match=r"LlamaForCausalLM.*backend='eager'"):
        neuron_trainer({"backend": "xla"}, model=reading())


def test_a_balancing_loss_is_refused_and_not_dropped():
    spec = Model("mixtral").but(num_local_experts=2)
    with pytest.raises(ValueError, match="router_aux_loss_coef"):
        neuron_trainer(model=build_model(spec))
    assert neuron_trainer({"router_aux_loss_coef": 0.0}, model=build_model(spec)).train().global_step == 2


def test_a_mixture_of_experts_is_refused_by_name_on_xla():
    model = build_model(Model("mixtral").but(num_local_experts=2))
    with pytest.raises(ValueError, match=r"MixtralForCausalLM.*backend='eager'"):
        neuron_trainer({"backend": "xla", "router_aux_loss_coef": 0.0}, model=model)


def test_prompt_tuning_is_refused():
    with pytest.raises(ValueError, match="PromptTuningConfig"):
        neuron_trainer(peft_config=PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


def test_the_model_is_an_ordinary_one_afterwards():
    trainer = neuron_trainer()
    trainer.train()
    assert trainer.model.generate(torch.tensor([[1, 9]]), min_new_tokens=3, max_new_tokens=3).shape == (1, 5)
