"""QLoRA and 8-bit AdamW, on real bitsandbytes. PEFT imports that wherever it is installed, so these run apart."""

import bitsandbytes
import pytest
import torch
from helpers import ROWS, SMALL, neuron_trainer, varied, weights_of
from peft import LoraConfig, PeftModel
from scripts import trained_by_both
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from conformance.fixtures.models import saved_model
from neuron_impl import NeuronGRPOConfig, NeuronGRPOTrainer
from scenarios.kinds import Model

WIDE = Model().but(hidden_size=128, intermediate_size=128, head_dim=32)
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
LORA = LoraConfig(r=32, target_modules="all-linear")


def qlora(options=None, quantization=NF4, peft_config=LORA):
    config = NeuronGRPOConfig(
        **SMALL | {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no"} | (options or {})
    )
    arguments = {"quantization_config": BitsAndBytesConfig(**quantization), "peft_config": peft_config}
    return NeuronGRPOTrainer(saved_model(WIDE)[0], varied, config, ROWS, **arguments)


@pytest.mark.parametrize("optim", ["sgd", "paged_adamw_8bit"])
def test_a_qlora_script_takes_the_update_of_trl(optim):
    def script(build, config_class, options):
        model = AutoModelForCausalLM.from_pretrained(
            saved_model(WIDE)[0], quantization_config=BitsAndBytesConfig(**NF4)
        )
        for layer in model.modules():  # Or on some CPUs TRL's first pass without a gradient would lose all later ones.
            layer.support_avx512bf16_for_cpu = False
        return build(model, varied, config_class(**options | {"optim": optim, "adam_epsilon": 0.03}), peft_config=LORA)

    assert trained_by_both(script) < 1e-3


@pytest.mark.parametrize("quantization", [NF4 | {"bnb_4bit_compute_dtype": "bfloat16"}, {"load_in_8bit": True}])
def test_it_samples_packed_trains_every_layer_and_saves_an_adapter_that_peft_loads(quantization, tmp_path):
    trainer = qlora({"output_dir": tmp_path, "beta": 0.1}, quantization)
    trainer.train()
    trainer.save_model()
    assert trainer.facts.packed and trainer.backend.name == "eager"
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(saved_model(WIDE)[0]), tmp_path)
    assert all(weight.any() for name, weight in loaded.named_parameters() if "lora_B" in name)


def test_the_merged_model_is_saved_quantized_and_loads(tmp_path):
    (trainer := qlora()).train()
    merged, ids = trainer.model.merge_and_unload(), torch.tensor([[7, 8, 9]])
    merged.save_pretrained(tmp_path)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, merged(ids).logits)


def test_8_bit_moments_resume_exactly(tmp_path):
    options = {"optim": "adamw_8bit", "save_strategy": "steps", "save_steps": 1, "max_steps": 3}
    (whole := qlora(options | {"output_dir": tmp_path / "a"})).train()
    (resumed := qlora(options | {"output_dir": tmp_path / "b"})).train(tmp_path / "a/checkpoint-2")
    assert isinstance(whole.optimizer.inner, bitsandbytes.optim.AdamW8bit)
    assert torch.uint8 in {state["state1"].dtype for state in whole.optimizer.inner.state.values()}
    assert torch.equal(weights_of(whole.model), weights_of(resumed.model))


def test_a_traced_back_end_keeps_the_moments_in_fp32_and_says_so():
    with pytest.warns(UserWarning, match="'adamw_8bit' needs backend='eager'"):
        trainer = neuron_trainer(
            {"optim": "adamw_8bit", "backend": "compile", "compiler": "eager", "verify_model": False}
        )
    assert trainer.optimizer.moments[0][0].dtype == torch.float32


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"options": {"backend": "compile"}}, "'compile' cannot run bitsandbytes"),
        ({"peft_config": None}, "Pass a peft_config"),
    ],
)
def test_what_cannot_train_quantized_weights_is_refused_by_name(arguments, words):
    with pytest.raises(ValueError, match=words):
        qlora(**arguments)
