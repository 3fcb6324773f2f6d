"""The log-probs that are trained on must be those of the model's plain forward pass."""

from dataclasses import replace

from ..kinds import Model, Parity
from ..recordings import NEVER_STOPS, Recording
from ..runs import BASE, FAMILIES
from ..vocabulary import LARGE

LONG = BASE.but(
    recording=Recording(prompt_words=(90, 41), completion_lengths=(70, 33, 80, NEVER_STOPS, 52)),
    max_completion_length=80,
    tuning={"row_buckets": [768]},
)
THIN = Model().but(
    hidden_size=8, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1, max_position_embeddings=2048
)
PAIR = BASE.but(num_generations=2, per_device_train_batch_size=2, learning_rate=1.0)
LONG_COMPLETIONS = PAIR.but(
    model=THIN, recording=Recording((20,), completion_lengths=(2000, 1237)), max_completion_length=2000
)
LARGE_VOCABULARY = PAIR.but(
    model=replace(THIN, vocabulary=LARGE),
    recording=Recording((12,), completion_lengths=(47, 29), vocabulary=LARGE),
    max_completion_length=47,
    tuning={"logit_chunk_tokens": 32},
)
LONG_AND_LARGE = LARGE_VOCABULARY.but(recording=replace(LARGE_VOCABULARY.recording, prompt_words=(1952,)))
# Prompts of one length, so that padding plays no part
DROPOUT = BASE.but(
    model=Model("gpt2").but(resid_pdrop=0.1, embd_pdrop=0.1), recording=Recording((9, 9, 9, 9)), beta=0.5, max_steps=2
)
OFF = {"disable_dropout": True}


def family(name: str, claim: str, full_only: bool = False, **without: object) -> Parity:
    model = FAMILIES[name]
    controls = {f"{option}={value}": BASE.but(model=model.but(**{option: value})) for option, value in without.items()}
    return Parity(f"logprobs/{name}", claim, BASE.but(model=model), controls, full_only=full_only)


SCENARIOS = [
    Parity(
        "logprobs/temperature",
        "Log-probs are taken at the temperature of sampling.",
        BASE.but(temperature=0.7),
        {"temperature 1": BASE},
    ),
    Parity(
        "logprobs/temperature-old-and-reference",
        "The old and the reference log-probs are taken at that temperature too.",
        BASE.but(temperature=1.4, beta=0.5, num_iterations=2, max_steps=2),
        {"temperature 1": BASE.but(beta=0.5, num_iterations=2, max_steps=2)},
    ),
    Parity(
        "logprobs/unfiltered",
        "top-k and top-p shape sampling, but not the log-probs.",
        BASE.but(top_k=5, top_p=0.5, temperature=1.3),
        {"temperature 1": BASE},
        same_as=BASE.but(temperature=1.3),
    ),
    family("mistral", "A sliding window holds.", sliding_window=None),
    family(
        "gemma2",
        "Soft-capped logits and attention, and a window in every other layer, hold.",
        final_logit_softcapping=None,
        attn_logit_softcapping=None,
        sliding_window=64,
    ),
    family("gpt2", "Absolute position ids start from 0 in every row.", scale_attn_by_inverse_layer_idx=False),
    family("lfm2", "A convolution over tokens reads neither padding nor another completion.", conv_L_cache=1),
    family("qwen2", "A window in some layers, and biased projections, hold.", sliding_window=64),
    family("qwen3", "A head that is tied to the embeddings gets both gradients.", tie_word_embeddings=False),
    family("granite", "Scaled logits hold.", full_only=True, logits_scaling=1.0),
    Parity(
        "logprobs/rope-base",
        "Positions are rotated by the checkpoint's RoPE base, which is 500,000 in Llama 3.",
        BASE.but(model=Model().but(rope_theta=500_000.0)),
        {"a base of 1,000,000": BASE.but(model=Model().but(rope_theta=1_000_000.0))},
    ),
    Parity(
        "logprobs/gemma2-bf16",
        "Soft caps and windows hold in bf16.",
        BASE.but(model=FAMILIES["gemma2"], bf16=True),
        {"no window": BASE.but(model=FAMILIES["gemma2"].but(sliding_window=64))},
        full_only=True,
    ),
    Parity(
        "logprobs/long-rows",
        "Long prompts and completions, which a packed sequence attends to in blocks, hold.",
        LONG,
        {"a window": LONG.but(model=Model("mistral").but(sliding_window=64))},
    ),
    Parity(
        "logprobs/long-completions",
        "Completions of 2,000 tokens, whose logits take several chunks, hold.",
        LONG_COMPLETIONS,
        {"a window": LONG_COMPLETIONS.but(model=replace(THIN.but(sliding_window=1024), family="mistral"))},
    ),
    Parity(
        "logprobs/large-vocabulary",
        "A vocabulary of 150,000 holds, over several chunks.",
        LARGE_VOCABULARY,
        {"another temperature": LARGE_VOCABULARY.but(temperature=1.1)},
    ),
    Parity(
        "logprobs/long-and-large",
        "A vocabulary of 150,000 holds in sequences of 2,000 tokens.",
        LONG_AND_LARGE,
        {"another temperature": LONG_AND_LARGE.but(temperature=1.1)},
        full_only=True,
    ),
    Parity(
        "logprobs/dropout",
        "A model that has dropout is scored without it, so two passes over the same tokens agree.",
        DROPOUT,
        {"no KL": DROPOUT.but(beta=0.0)},
    ),
    Parity(
        "logprobs/dropout-disabled",
        "Asked to disable dropout, a trainer does so in the dropout layers.",
        DROPOUT.but(tuning=OFF),
        {"no KL": DROPOUT.but(beta=0.0)},
    ),
    Parity(
        "logprobs/attention-dropout-disabled",
        "Asked to disable dropout, a trainer does so in attention too, where it is a number and not a layer.",
        BASE.but(model=Model().but(attention_dropout=0.1), tuning=OFF),
        {"half the step": BASE.but(learning_rate=0.125)},
    ),
]
