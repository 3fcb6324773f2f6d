"""The subject's sampler."""

from ..kinds import Distribution, Model
from ..recordings import Recording
from ..runs import BASE, FAMILIES, LORA

# About 7,000 tokens a step, from prompts of very different lengths.
MANY = BASE.but(
    live=True,
    recording=Recording(prompt_words=(2, 13, 6, 9)),
    num_generations=128,
    per_device_train_batch_size=128,
    gradient_accumulation_steps=4,
    max_completion_length=16,
)
GREEDY = BASE.but(live=True, top_k=1, max_completion_length=20, per_device_train_batch_size=16)

SCENARIOS = [
    Distribution(
        "sampling/temperature",
        "Tokens follow the policy at the temperature given, with no filter that was not asked for.",
        MANY.but(temperature=1.5),
        {"cooler": {"temperature": 1.2}, "warmer": {"temperature": 1.9}, "a top-k of 50": {"top_k": 50}},
    ),
    Distribution(
        "sampling/checkpoint-settings",
        "The run's sampling options hold, also at their defaults, whatever the checkpoint's generation config says.",
        MANY.but(model=Model(generation=(("do_sample", True), ("temperature", 0.6), ("top_k", 20), ("top_p", 0.8)))),
        {"the checkpoint's temperature": {"temperature": 0.6}, "its top-k": {"top_k": 20}, "its top-p": {"top_p": 0.8}},
    ),
    Distribution(
        "sampling/checkpoint-min-p",
        "The checkpoint's min_p does not reach a run that sets none.",
        MANY.but(model=Model(generation=(("do_sample", True), ("min_p", 0.3)))),
        {"the checkpoint's min-p": {"min_p": 0.3}},
    ),
    *(
        Distribution(
            f"sampling/checkpoint-{name}",
            f"The checkpoint's {setting[0]} does not reach the sampler, whose tokens are trained on as the policy's.",
            GREEDY.but(model=Model(generation=(setting,))),
            {"unfiltered": {"top_k": 0}},
        )
        for name, setting in {"penalty": ("repetition_penalty", 1.5), "no-repeat": ("no_repeat_ngram_size", 2)}.items()
    ),
    Distribution(
        "sampling/top-k",
        "top-k keeps exactly k tokens.",
        MANY.but(top_k=5),
        {"one more": {"top_k": 6}, "one fewer": {"top_k": 4}},
    ),
    Distribution(
        "sampling/top-p",
        "top-p comes after the temperature, and keeps the token that crosses it.",
        MANY.but(top_p=0.6, temperature=0.7),
        {"wider": {"top_p": 0.7}, "narrower": {"top_p": 0.59}, "temperature 1": {"temperature": 1.0}},
    ),
    Distribution(
        "sampling/min-p",
        "min-p is a fraction of the likeliest token's probability.",
        MANY.but(min_p=0.3),
        {"wider": {"min_p": 0.2}, "narrower": {"min_p": 0.31}},
    ),
    Distribution(
        "sampling/all-filters",
        "top-p takes its mass from what top-k has left.",
        MANY.but(top_k=12, top_p=0.8, min_p=0.15, temperature=0.8),
        {"no top-k": {"top_k": 0}, "no top-p": {"top_p": 1.0}},
        full_only=True,
    ),
    Distribution(
        "sampling/fresh-weights",
        "After an update, the sampler uses the new weights.",
        GREEDY.but(model=LORA, top_k=3, max_steps=3, learning_rate=1.0),
        {"greedy": {"top_k": 1}},
    ),
    Distribution(
        "sampling/fresh-weights-unfiltered",
        "After an update, the sampler uses the new weights. This needs no filter and no adapter.",
        BASE.but(
            live=True,
            recording=MANY.recording,
            num_generations=32,
            per_device_train_batch_size=128,
            max_completion_length=16,
            max_steps=2,
            learning_rate=8.0,
        ),
        {},
    ),
    Distribution(
        "sampling/independent",
        "Completions are drawn independently, within a group and when a prompt comes again.",
        BASE.but(live=True, recording=Recording((5, 8)), max_completion_length=16, max_steps=3, learning_rate=0.0),
        {"greedy": {"top_k": 1}},
    ),
    Distribution(
        "sampling/small-waves",
        "Sampling in batches that fit a small KV cache changes nothing.",
        GREEDY.but(tuning={"max_cache_bytes": 48_000}),
        {"unfiltered": {"top_k": 0}},
    ),
    *(
        Distribution(
            f"sampling/greedy-{name}",
            f"With top_k=1, each token is the likeliest by {name}'s plain forward pass.",
            GREEDY.but(model=FAMILIES[name]),
            {"unfiltered": {"top_k": 0}},
            full_only=name not in ("gemma2", "gpt2", "lfm2"),
        )
        for name in FAMILIES
    ),
]
