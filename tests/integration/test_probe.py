"""Which models are packed, which take the plain path, and which are refused."""

import sys
from dataclasses import replace
from importlib import import_module
from types import ModuleType

import pytest
import torch
from helpers import evidence, neuron_trainer, weights_of
from peft import LoraConfig, PromptTuningConfig, get_peft_model

from conformance.checks.dispatch import judge
from conformance.fixtures.models import build_model
from conformance.launch.distributed import AS_NEURON
from conformance.launch.processes import run_in_processes
from conformance.subjects.neuron import NeuronSubject
from neuron_impl.backends import open_backend
from neuron_impl.kernels import attention
from neuron_impl.model.reduced import first_layers
from neuron_impl.trainer.device_probe import verify_on_device
from neuron_impl.trainer.probe import probe
from scenarios.kinds import Model, Parity
from scenarios.runs import BASE, FAMILIES


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "gemma3_text", "gpt2"])
def test_the_common_families_are_packed(family):
    facts = probe(build_model(FAMILIES.get(family, Model(family))), value_bytes=4)
    assert facts.packed, facts.reason


def test_a_recurrent_layer_is_packed_with_a_state_in_the_cache():
    facts = probe(build_model(FAMILIES["lfm2"]), value_bytes=4)
    assert facts.packed and facts.state_bytes


def test_a_model_with_its_own_attention_takes_the_plain_path_and_says_so():
    with pytest.warns(UserWarning, match="unpacked"):
        assert not neuron_trainer(model=build_model(Model("bloom"))).facts.packed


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


def test_a_mixture_of_experts_takes_the_same_step_on_xla_with_its_balancing_loss():
    def router_after_a_step(backend, coefficient):
        options = {"backend": backend, "router_aux_loss_coef": coefficient, "optim": "sgd", "learning_rate": 0.1}
        trainer = neuron_trainer(
            options | {"max_steps": 1}, model=build_model(Model("mixtral").but(num_local_experts=4))
        )
        trainer.train()
        return trainer.model.model.layers[0].mlp.gate.weight.detach().cpu()

    balanced = router_after_a_step("eager", 1.0)
    effect = (balanced - router_after_a_step("eager", 0.0)).norm()
    assert (router_after_a_step("xla", 1.0) - balanced).norm() < 1e-3 * effect


def test_prompt_tuning_is_refused():
    with pytest.raises(ValueError, match="PromptTuningConfig"):
        neuron_trainer(peft_config=PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


def test_the_model_is_an_ordinary_one_afterwards():
    trainer = neuron_trainer()
    trainer.train()
    assert trainer.model.generate(torch.tensor([[1, 9]]), min_new_tokens=3, max_new_tokens=3).shape == (1, 5)


# On the device


class DoubledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def lora_model():
    return get_peft_model(build_model(Model().but(num_hidden_layers=4)), LoraConfig(target_modules=["q_proj"]))


@pytest.mark.parametrize("backend", ["xla", evidence("compile")])
@pytest.mark.parametrize(
    ("fault", "what"), [(lambda output: 1.1 * output, "log-probs"), (DoubledGradient.apply, "gradient of .*lora_A")]
)
def test_an_operator_that_is_wrong_on_the_back_end_alone_is_refused(backend, fault, what):
    def hook(module, inputs, output):
        return fault(output) if torch.compiler.is_compiling() else output

    model, options = lora_model(), {"backend": backend, "compiler": "eager"}
    model.get_decoder().layers[0].self_attn.q_proj.register_forward_hook(hook)
    with pytest.raises(ValueError, match=f"LlamaForCausalLM would be trained wrongly by backend='{backend}'.*{what}"):
        neuron_trainer(options, model=model)
    neuron_trainer(options | {"verify_model": False}, model=model)


def test_a_buffer_that_the_model_casts_for_itself_is_left_in_its_own_type():
    def cast(module, inputs):
        module.offset = module.offset.to(inputs[0].dtype)

    model = build_model(Model())
    model.model.norm.register_buffer("offset", torch.ones(2))
    model.model.norm.register_forward_pre_hook(cast)
    probe(model, 4)
    assert model.model.norm.offset.dtype == torch.float32


def test_a_model_that_amplifies_rounding_is_not_refused_for_it():
    model = build_model(Model())
    model.model.layers[0].register_forward_hook(lambda _, __, output: output + (1e4 * output).sin())
    assert neuron_trainer({"backend": "xla"}, model=model).facts.packed


def test_a_kv_cache_that_is_wrong_on_the_device_alone_is_not_used(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "index_copy", lambda cache, *_: cache * 1)  # Only XLA takes that form.
    with pytest.warns(UserWarning, match="unpacked.*logits from the KV cache"):
        assert not neuron_trainer({"backend": "xla"}).facts.packed


def test_a_model_whose_outer_forward_pass_changes_the_gradient_is_not_packed():
    def hooked():
        model = lora_model()
        model.register_forward_hook(lambda _, __, out: replace(out, logits=DoubledGradient.apply(out.logits)))
        return model

    with pytest.warns(UserWarning, match="unpacked.*gradient of"):
        trainers = [neuron_trainer({"max_steps": 1}, model=make()) for make in (lora_model, hooked)]
    assert [each.facts.packed for each in trainers] == [True, False]


def test_the_probe_reaches_a_kind_of_layer_that_comes_late():
    kinds = ["sliding_attention"] * 3 + ["full_attention"] + ["sliding_attention"] * 4
    model = build_model(Model("gemma3_text").but(num_hidden_layers=8, layer_types=tuple(kinds)))
    with first_layers(model):
        assert len(model.model.layers) == 5
    assert [layer.self_attn.layer_idx for layer in model.model.layers] == list(range(8))


def test_a_model_that_counts_on_all_its_layers_is_probed_whole():
    model = lora_model()
    decoder = model.get_decoder()
    decoder.norm.register_forward_hook(lambda _, __, output: output * decoder.layers[3].input_layernorm.weight)
    assert neuron_trainer(model=model).facts.packed


def test_the_probe_leaves_the_weights_and_the_random_state_as_they_were():
    model = lora_model()
    weights, values, state = list(model.parameters()), weights_of(model), torch.get_rng_state()
    verify_on_device(model, probe(model, 4), open_backend("xla", use_cpu=True), checkpointing=True)
    assert list(map(id, model.parameters())) == list(map(id, weights))
    assert torch.equal(weights_of(model), values) and torch.equal(torch.get_rng_state(), state)


def test_a_model_whose_trainable_weights_are_unused_is_refused():
    model = build_model(Model()).requires_grad_(False)
    model.unused = torch.nn.Linear(2, 2)
    with pytest.raises(ValueError, match="No trainable weight of LlamaForCausalLM affects"):
        neuron_trainer(model=model)


LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
SPLITTING = {
    "gpt_bigcode": Model("gpt_bigcode"),
    "deepseek_v3": Model("deepseek_v3").but(num_key_value_heads=4, first_k_dense_replace=2, **LATENT),
    "minicpm3": Model("minicpm3").but(num_key_value_heads=4, scale_emb=1, **LATENT),
}


def train_with_and_without_the_split_kernel(family):
    def update(backend):
        model = build_model(SPLITTING[family])
        before, options = weights_of(model), {"backend": backend, "max_steps": 1, "optim": "sgd", "learning_rate": 1.0}
        neuron_trainer(options, model=model, sampler=lambda _, seeds: [[10 + each % 40] for each in seeds]).train()
        return weights_of(model) - before

    sys.modules["neuron_impl.backends.xla_split"] = ModuleType("without_the_kernel")
    with pytest.raises(ValueError, match="would be trained wrongly"):
        update("xla")
    del sys.modules["neuron_impl.backends.xla_split"]
    import_module("neuron_impl.backends.xla_split")
    right = update("eager")
    return ((update("xla") - right).norm() / right.norm()).item()


@pytest.mark.parametrize("family", ["gpt_bigcode", evidence("deepseek_v3"), evidence("minicpm3")])
def test_split_is_right_with_functionalization_off_and_would_be_refused_if_not(family):
    as_neuron = AS_NEURON | {"PJRT_DEVICE": "CPU"}
    (gap,) = run_in_processes(train_with_and_without_the_split_kernel, (family,), [as_neuron])
    assert gap < 1e-4
