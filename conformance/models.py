"""Tiny seeded models and their tokenizer, built on the spot."""

import os
import tempfile
import zlib
from functools import cache
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

from scenarios import vocabulary
from scenarios.kinds import Model

from .variables import SCRATCH_VARIABLE

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
ROTARY_SIZES = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}

CHAT_TEMPLATE = (
    "<bos> {% for message in messages %}<{{ message.role }}> {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def build_tokenizer(pad_is_eos: bool = False, size: int = vocabulary.SMALL, adds_bos: bool = True) -> Any:
    backend = Tokenizer(models.WordLevel({vocabulary.word(token): token for token in range(size)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(list(vocabulary.SPECIAL))
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", vocabulary.BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<bos>",
        eos_token="<eos>",
        pad_token="<eos>" if pad_is_eos else "<pad>",
        chat_template=CHAT_TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
    )


def build_model(spec: Model) -> Any:
    pad = vocabulary.EOS if spec.pad_is_eos else vocabulary.PAD
    tokens = {"bos_token_id": vocabulary.BOS, "eos_token_id": vocabulary.EOS, "pad_token_id": pad}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    options: dict[str, Any] = SIZES | (no_dropout if spec.family == "gpt2" else ROTARY_SIZES) | tokens
    options |= {name: list(value) if isinstance(value, tuple) else value for name, value in spec.options}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(spec.family, vocab_size=spec.vocabulary, **options))
    model.generation_config = GenerationConfig(
        **tokens | {"eos_token_id": list(spec.stop_ids)}, **dict(spec.generation)
    )
    randomize(dict(model.named_parameters()))
    for token in spec.shunned:
        model.lm_head.bias.data[token] = -1e5
        model.lm_head.weight.data[token] *= 3e3
    return model.eval()


@torch.no_grad()
def randomize(weights: dict[str, Any]) -> None:
    """The usual start is so close to zero that a model hardly reads its context, and a wrong mask would not show."""
    for name, weight in weights.items():
        # Seeded by name, so that a model and its control share every weight that both have.
        noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        weight.copy_(0.2 * noise if weight.ndim > 1 else weight + 0.1 * noise)


def wrapped(model: Any, wrappers: tuple[str, ...]) -> Any:
    # `disable` gives the wrapper of torch.compile, and compiles nothing.
    ways = {"checkpoint": checkpoint_wrapper, "compile": torch.compiler.disable}
    for name in wrappers:
        layers = model.get_decoder().layers
        for index, layer in enumerate(layers):
            layers[index] = ways[name](layer)  # type: ignore[operator]
    return model


@cache
def scratch() -> tempfile.TemporaryDirectory[str]:
    """Removed when the process ends."""
    return tempfile.TemporaryDirectory(prefix="grpo-check-", dir=os.environ.get(SCRATCH_VARIABLE))


def new_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=scratch().name))


@cache
def saved_model(spec: Model) -> tuple[str, str | None]:
    """The folders of the model and of its adapter."""
    folder, model = new_folder(), build_model(spec)
    model.save_pretrained(folder / "model")
    build_tokenizer(spec.pad_is_eos, spec.vocabulary, spec.adds_bos).save_pretrained(folder / "model")
    if not spec.lora:
        return str(folder / "model"), None
    whole = list(spec.modules_to_save) or None
    lora = LoraConfig(r=4, lora_alpha=2, target_modules="all-linear", modules_to_save=whole, task_type="CAUSAL_LM")
    adapted = get_peft_model(model, lora)
    # A new adapter is zero, which hides both whether it is applied and the gradient of its first matrix.
    randomize({name: weight for name, weight in adapted.named_parameters() if weight.requires_grad})
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return str(folder / "model"), str(folder / "adapter")
