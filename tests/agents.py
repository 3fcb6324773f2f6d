"""A word-level model that calls tools by chance, so that episodes can be sampled for real."""

import torch
from helpers import SMALL
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import reference
from neuron_impl import NeuronGRPOConfig, NeuronGRPOTrainer

MARKERS = ["<end>", "<user>", "<assistant>", "<tool>"]
WORDS = ["?", "look", "call", *"abcdefg"]
TEMPLATE = """{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}
{% for turn in messages %}<{{ turn.role }}> {{ turn.content }}
{% for each in turn.tool_calls or [] %} call {{ each.function.name }} {{ each.function.arguments }}{% endfor %} <end>
{% endfor %}{% if add_generation_prompt %} <assistant> {% endif %}"""
CALL = {"type": "function", "function": {"name": "look", "arguments": {"words": "{content}"}}}
RESPONSE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<assistant>",
    "fields": {
        "tool_calls": {"open": "call", "close": "<end>", "repeats": True, "content": "text", "transform": CALL},
        "content": {"close": "<end>", "content": "text"},
    },
}
ROWS = [{"prompt": [{"role": "user", "content": text}]} for text in ("a b c", "g", "d e f a b", "c c")]
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "router_aux_loss_coef": 0.1},
    "mamba": {"state_size": 4},
}


def look(words: str) -> str:
    """Look.

    Args:
        words: What for.
    """
    return " ".join(["a", "b"] * (1 + 5 * (len(words) % 3)))


def as_look(function):
    function.__name__, function.__doc__, function.__annotations__ = "look", look.__doc__, look.__annotations__
    return function


def tokenizer():
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(MARKERS + WORDS)}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(MARKERS)
    names = {"eos_token": "<end>", "pad_token": "<end>", "model_input_names": ["input_ids", "attention_mask"]}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TEMPLATE, response_template=RESPONSE, **names
    )


def model(family="llama"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": len(MARKERS + WORDS), "eos_token_id": 0, "bos_token_id": None, "pad_token_id": None}
    options = sizes | tokens | {"num_key_value_heads": 2, "initializer_range": 0.2} | FAMILIES[family]
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **options))


def by_length(completion_ids, **_):
    return [len(ids) % 5 for ids in completion_ids]


def agent(impl, options=None, reward=by_length, rows=ROWS, family="llama", **arguments):
    options = SMALL | {"max_completion_length": 96, "use_cpu": True, "save_strategy": "no"} | (options or {})
    arguments = {"tools": [look], "processing_class": tokenizer()} | arguments
    if impl == "reference":
        return reference.GRPOTrainer(model(family), reward, reference.GRPOConfig(**options), rows, **arguments)
    config = NeuronGRPOConfig(**{"backend": impl, "disable_tqdm": True, "logging_steps": 1} | options)
    return NeuronGRPOTrainer(model(family), reward, config, rows, **arguments)


def scripted(*turns):
    """A sampler that gives each episode the same turns, one after another."""

    def sample(histories, seeds):
        encode = tokenizer().encode
        chosen = [turns[min(ids.count(MARKERS.index("<tool>")), len(turns) - 1)] for ids in histories]
        return [encode(f"{turn} <end>") for turn in chosen]

    return sample
