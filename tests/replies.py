"""A byte-level tokenizer with a chat template, and a one-step run on replies that are given as text."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import reference
from neuron_impl import NeuronGRPOConfig, NeuronGRPOTrainer

TURNS = "{% for turn in messages %}<turn>{{ turn.role }}\n{{ turn.content }}<eot>{% endfor %}"
QUESTION = [{"role": "user", "content": "2+2?"}]


def byte_tokenizer(opening="", special=(), **tokens):
    """`opening` is what the template writes at the start of a reply."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE(dict(zip(alphabet, range(256), strict=True)), merges=[]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<pad>", "<turn>", "<eot>", *special])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=TURNS + "{% if add_generation_prompt %}<turn>assistant\n" + opening + "{% endif %}",
        model_input_names=["input_ids", "attention_mask"],
        **{"eos_token": "<eot>"} | tokens,
    )


def tiny_config(tokenizer, family="llama", **options):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    return AutoConfig.for_model(family, initializer_range=0.3, **sizes | tokens | options)


def scored(impl, tokenizer, rewards, replies, prompt=QUESTION, **options):
    """What each function gives each reply, in a real step. The right answer is 4."""
    build, config, own = {
        "reference": (reference.GRPOTrainer, reference.GRPOConfig, {}),
        "rloo": (reference.RLOOTrainer, reference.RLOOConfig, {}),
        "neuron": (NeuronGRPOTrainer, NeuronGRPOConfig, {"backend": "eager", "disable_tqdm": True}),
    }[impl]
    sizes = dict.fromkeys(("num_generations", "per_device_train_batch_size"), len(replies))
    args = config(max_steps=1, max_completion_length=48, use_cpu=True, save_strategy="no", **sizes | own | options)
    trainer = build(
        AutoModelForCausalLM.from_config(tiny_config(tokenizer)),
        rewards,
        args,
        [{"prompt": prompt, "answer": "4"}],
        processing_class=tokenizer,
        sampler=lambda *_: [tokenizer.encode(reply + "<eot>") for reply in replies],
    )
    rows = []
    trainer.checkpoints.run_log.add = lambda _, entries: rows.extend(entries)
    trainer.train()
    return [[row["rewards"][name] for row in rows] for name in trainer.rewards.names]
