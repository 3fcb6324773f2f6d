"""The model that is trained is the model that the user gave, in both trainers."""

import copy

import pytest
import torch
from helpers import ROWS, SMALL, neuron_trainer, reference_trainer, varied, weights_of
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.lfm2 import modeling_lfm2

from conformance.fixtures.models import build_model, build_tokenizer, randomize
from neuron_impl import NeuronGRPOConfig, NeuronGRPOTrainer
from neuron_impl.kernels.attention import AttentionRule
from neuron_impl.model.export import WeightExport
from neuron_impl.sampling.kv_cache import DecodeLayout, KVCache
from reference.extras.weight_sync import PolicyWeights
from scenarios import vocabulary
from scenarios.kinds import Model
from scenarios.runs import FAMILIES

BOTH = pytest.mark.parametrize("build", [reference_trainer, neuron_trainer])
ONE_STEP = {"max_steps": 1, "optim": "sgd", "max_grad_norm": 0.0, "learning_rate": 0.1, "shuffle_dataset": False}
TOKENS = torch.tensor([list(vocabulary.ORDINARY[:9])])
EXPERTS = Model("qwen3_moe").but(
    num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, router_aux_loss_coef=0.0
)


def fixed(prompts, seeds):
    return [list(vocabulary.ORDINARY[index : 2 * index + 2]) for index in range(len(prompts))]


def lora(**options):
    return LoraConfig(**{"r": 2, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options)


def adapted(model):
    model = get_peft_model(model, lora())
    randomize({name: weight for name, weight in model.named_parameters() if weight.requires_grad})
    return model


def update_by(build, model, options=None, **arguments):
    before = weights_of(model).float()
    trainer = build(ONE_STEP | (options or {}), model=model, sampler=fixed, **arguments)
    trainer.train()
    return weights_of(trainer.model).float() - before


def gap(found, right):
    return ((found - right).norm() / right.norm()).item()


def logits_of(model):
    with torch.no_grad():
        return model(input_ids=TOKENS).logits


@BOTH
def test_activated_lora_is_refused(build):
    with pytest.raises(ValueError, match="alora_invocation_tokens"):
        build(peft_config=lora(alora_invocation_tokens=[11]))


@BOTH
def test_a_hook_on_a_gradient_outlasts_the_cast_to_fp32(build):
    model = build_model(Model()).bfloat16()
    model.lm_head.weight.register_hook(torch.zeros_like)
    head = model.lm_head.weight.detach().float()
    assert update_by(build, model).any()
    assert torch.equal(model.lm_head.weight, head)


def test_the_reference_samples_prompt_tuning_as_it_scores_it():
    tuning = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    trainer = reference_trainer({"top_k": 1}, peft_config=tuning)
    prompt = TOKENS[0].tolist()
    (sampled,) = trainer.sampler([prompt], [0])
    logits = trainer.model(input_ids=torch.tensor([prompt + sampled])).logits[0, -len(sampled) - 1 : -1]
    assert logits.argmax(-1).tolist() == sampled


@BOTH
def test_small_gradients_do_not_underflow_on_an_fp16_base(build):
    def reward(completion_ids, **_):
        return [1e-7 * value for value in varied(completion_ids)]

    def update(dtype):
        model = adapted(build_model(Model()).half().to(dtype))
        return update_by(build, model, {"scale_rewards": "none", "learning_rate": 1e6}, reward=reward)

    with pytest.warns(UserWarning, match="float16"):
        found = update(torch.float16)
    assert gap(found, update(torch.float32)) < 1e-5


@pytest.mark.filterwarnings("ignore:This model is trained unpacked")
@pytest.mark.parametrize("family", ["qwen2", "lfm2"], ids=["packed", "unpacked"])
def test_attention_scores_are_not_rounded_to_bf16(family):
    """Every key shares a large part, as in Qwen2's first layer. The softmax cancels it, unless it was rounded."""
    model = build_model(FAMILIES[family])
    policy = neuron_trainer({"bf16": True}, model=model).updater.learner.policy
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(1, heads, 16, 8, generator=generator).bfloat16() for heads in (4, 2, 2))
    query[..., 0] = key[..., 0] = 64
    causal = torch.ones(16, 16).tril().bool()
    right = torch.nn.functional.scaled_dot_product_attention(
        query.double(), key.double(), value.double(), causal, scale=1.0, enable_gqa=True
    )
    with policy.running(), policy.precision():
        for found in attention_outputs(policy, query, key, value, causal):
            assert gap(found, right[:, :, -found.shape[2] :]) < 0.01


def attention_outputs(policy, query, key, value, causal):
    if not policy.packed:
        layer = next(each for each in policy.modules() if isinstance(each, modeling_lfm2.Lfm2Attention))
        mask = torch.where(causal, 0, -torch.inf)[None, None]
        return [modeling_lfm2.eager_attention_forward(layer, query, key, value, mask, scaling=1.0)[0].transpose(1, 2)]
    rule = AttentionRule(lambda batch, head, query_at, key_at: key_at <= query_at, 1.0, None, None)
    prompt, completion = (
        KVCache(key[:, :, :8], value[:, :, :8]),
        KVCache(key[0, :, 8:].clone(), value[0, :, 8:].clone()),
    )
    decoding = DecodeLayout([prompt], [completion], torch.tensor([8]), torch.tensor([7]))
    last = (each[:, :, -1:] for each in (query, key, value))
    return [rule.attend(query, key, value, causal[None]), decoding.attend(rule, *last)]


# A mixture of experts


def test_lora_on_experts_takes_the_same_step_in_both_trainers():
    model, options = adapted(build_model(EXPERTS)), {"beta": 0.1, "max_steps": 2}
    assert any("experts.base_layer.lora_A" in name for name, _ in model.named_parameters())
    right = update_by(reference_trainer, copy.deepcopy(model), options)
    assert gap(update_by(neuron_trainer, model, options), right) < 1e-4


@BOTH
def test_lora_on_experts_is_saved_merged_and_resumed(build, tmp_path):
    options = {"output_dir": str(tmp_path), "save_strategy": "steps", "save_steps": 1}
    trainer = build(options, model=adapted(build_model(EXPERTS)))
    trainer.train()
    right = logits_of(trainer.model)
    assert gap(logits_of(PeftModel.from_pretrained(build_model(EXPERTS), tmp_path / "checkpoint-2")), right) < 1e-5

    if build is neuron_trainer:
        export = WeightExport(trainer.model, trainer.placement)
    else:
        export = PolicyWeights(trainer.model, trainer.own_name, bf16=False)
    merged = build_model(EXPERTS)
    merged.load_state_dict(dict(export.merged()))
    assert gap(logits_of(merged), right) < 1e-5

    resumed = build({"output_dir": str(tmp_path / "again")}, model=adapted(build_model(EXPERTS)))
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert torch.equal(weights_of(resumed.model), weights_of(trainer.model))


@BOTH
def test_lora_on_all_linear_layers_leaves_out_a_router_that_extends_linear(build):
    model = build_model(Model("phimoe").but(num_local_experts=2, router_aux_loss_coef=0.0))
    trainer = build({"max_steps": 1}, model=model, peft_config=lora())
    trainer.train()
    assert trainer.state.log_history[0]["grad_norm"] > 0


# A composite checkpoint


@pytest.fixture(scope="module")
def qwen3_5(tmp_path_factory):
    text = {"vocab_size": vocabulary.SMALL, "hidden_size": 32, "intermediate_size": 64, "head_dim": 32}
    text |= {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
    text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    model = AutoModelForImageTextToText.from_config(
        AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    )
    randomize(dict(model.named_parameters()))
    folder = tmp_path_factory.mktemp("qwen3_5")
    model.save_pretrained(folder)
    return str(folder)


@BOTH
@pytest.mark.filterwarnings("ignore:This model is trained unpacked")
@pytest.mark.parametrize("with_lora", [True, False], ids=["lora", "full"])
def test_a_composite_model_is_saved_as_the_class_that_it_names(build, with_lora, qwen3_5, tmp_path):
    trainer = build({"max_steps": 1, "weight_decay": 1.0}, model=qwen3_5, peft_config=lora() if with_lora else None)
    trainer.train()
    trainer.save_model(str(tmp_path))
    base = AutoModelForImageTextToText.from_pretrained(qwen3_5)
    loaded = AutoModelForImageTextToText.from_pretrained(tmp_path)
    assert gap(logits_of(loaded), logits_of(trainer.model)) < 1e-5 < 1e-2 < gap(logits_of(loaded), logits_of(base))
    assert torch.equal(loaded.model.visual.pos_embed.weight, base.model.visual.pos_embed.weight)


@BOTH
@pytest.mark.filterwarnings("ignore:This model is trained unpacked")
@pytest.mark.parametrize("with_lora", [True, False], ids=["lora", "full"])
def test_a_run_on_the_text_part_alone_resumes_in_the_composite_model(build, with_lora, qwen3_5, tmp_path):
    def trainer(model, **options):
        return build({"beta": 0.1} | options, model=model, peft_config=lora() if with_lora else None, sampler=fixed)

    text_part = AutoModelForCausalLM.from_pretrained(qwen3_5)
    unbroken = trainer(text_part, output_dir=str(tmp_path), save_strategy="steps", save_steps=1)
    unbroken.train()
    resumed = trainer(qwen3_5, output_dir=str(tmp_path / "again"))
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert gap(logits_of(resumed.model), logits_of(unbroken.model)) < 1e-5


@BOTH
def test_an_adapter_folder_in_place_of_a_model_is_not_trained_from_zeros(build, qwen3_5, tmp_path):
    adapted(AutoModelForImageTextToText.from_pretrained(qwen3_5)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="is_trainable"):
        build(model=str(tmp_path))


@BOTH
@pytest.mark.filterwarnings("ignore:This model is trained unpacked")
def test_a_vision_tower_that_is_not_frozen_does_not_decay(build):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": vocabulary.SMALL, "num_key_value_heads": 2, "head_dim": 8}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=sizes | {"image_size": 32})
    model = AutoModelForCausalLM.from_config(config)
    tower = weights_of(model.model.vision_tower)
    assert update_by(build, model, {"weight_decay": 1.0}).any()
    assert torch.equal(weights_of(model.model.vision_tower), tower)


# Options of from_pretrained


def test_revision_reaches_the_tokenizer_and_the_saved_adapter(tmp_path):
    """In a cache as the Hub's client lays it out"""
    repository = tmp_path / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    for branch, commit in {"main": "a" * 40, "older": "b" * 40}.items():
        (repository / "refs" / branch).write_text(commit)
        build_model(Model()).save_pretrained(repository / "snapshots" / commit)
        build_tokenizer(pad_is_eos=branch == "older").save_pretrained(repository / "snapshots" / commit)
    where = {"revision": "older", "cache_dir": str(tmp_path), "local_files_only": True}
    config = NeuronGRPOConfig(backend="eager", use_cpu=True, model_init_kwargs=where, **SMALL)
    trainer = NeuronGRPOTrainer("someone/tiny", varied, config, ROWS, peft_config=lora())
    assert trainer.processing_class.pad_token == "<eos>"
    assert trainer.model.peft_config["default"].revision == "older"


def test_device_map_among_the_options_has_no_effect(tmp_path):
    build_model(Model()).save_pretrained(tmp_path)
    too_small = {"device_map": "auto", "max_memory": {"cpu": 40_000}}
    found, right = (neuron_trainer({"model_init_kwargs": each}, model=str(tmp_path)) for each in (too_small, None))
    found.train(), right.train()
    assert torch.equal(weights_of(found.model), weights_of(right.model))


@BOTH
def test_a_model_that_device_map_has_spread_out_is_refused_by_that_name(build, tmp_path):
    build_model(Model()).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto", max_memory={"cpu": 60_000})
    with pytest.raises(ValueError, match=r"device_map has spread the model over .*disk"):
        build(model=model)
