"""The log-probs that are trained on must be the model's own."""

from .kinds import Model, Parity
from .recordings import NEVER_STOPS, Recording
from .runs import BASE, FAMILIES

LONG = BASE.but(
    recording=Recording(prompt_words=(90, 41), completion_lengths=(70, 33, 80, NEVER_STOPS, 52)),
    max_completion_length=80,
    tuning={"row_buckets": [768]},
)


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
    family("gpt2", "Absolute positions start from 0 in every row.", scale_attn_by_inverse_layer_idx=False),
    family("lfm2", "A convolution over tokens reads neither padding nor another completion.", conv_L_cache=1),
    family("qwen2", "A window in some layers, and biased projections, hold.", sliding_window=64),
    family("qwen3", "A head that is tied to the embeddings gets both gradients.", tie_word_embeddings=False),
    family("granite", "Scaled logits hold.", full_only=True, logits_scaling=1.0),
    Parity(
        "logprobs/gemma2-bf16",
        "Soft caps and windows hold in bf16.",
        BASE.but(model=FAMILIES["gemma2"], bf16=True),
        {"no window": BASE.but(model=FAMILIES["gemma2"].but(sliding_window=64))},
        full_only=True,
    ),
    Parity(
        "logprobs/long-rows",
        "Long prompts and completions, which a packed row attends to in blocks, hold.",
        LONG,
        {"a window": LONG.but(model=Model("mistral").but(sliding_window=64))},
    ),
]
