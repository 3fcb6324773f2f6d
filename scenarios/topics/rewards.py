"""From rewards to advantages."""

from ..kinds import Parity, of_function
from ..recordings import Recording
from ..runs import BASE, RLOO, SHUFFLED

TWO = BASE.but(rewards=("spread", "brevity"))
FOUR_GROUPS = BASE.but(per_device_train_batch_size=16)
PARTLY = BASE.but(rewards=("spread", "sometimes"), reward_weights=[0.5, 2.0])
EACH = PARTLY.but(multi_objective_aggregation="normalize_then_sum", per_device_train_batch_size=16)
FLAT = BASE.but(rewards=("flat_for_some",))
EQUAL = BASE.but(rewards=("mostly_flat",), num_generations=8, per_device_train_batch_size=64)
SAME_PROMPT = BASE.but(recording=Recording(prompt_words=(9, 9), one_prompt=True))
RLOO_CLIPPED = RLOO.but(reward_clip_range=(0.4, 2.0), normalize_advantages=True)

SCENARIOS = [
    *of_function(
        "advantages",
        Parity(
            "rewards/scale-group",
            "An advantage is a reward less its group's mean, over its group's standard deviation.",
            BASE.but(scale_rewards="group"),
            {"no scaling": BASE.but(scale_rewards="none"), "the rollout's spread": BASE.but(scale_rewards="batch")},
            core=True,
        ),
        Parity(
            "rewards/scale-batch",
            "scale_rewards='batch' divides by the spread of the whole rollout, however that is cut up.",
            BASE.but(scale_rewards="batch", per_device_train_batch_size=4, gradient_accumulation_steps=2),
            {"the group's spread": BASE.but(scale_rewards="group"), "no scaling": BASE.but(scale_rewards="none")},
        ),
        Parity(
            "rewards/scale-none",
            "scale_rewards='none' only subtracts the group's mean.",
            BASE.but(scale_rewards="none"),
            {"the group's spread": BASE.but(scale_rewards="group")},
        ),
        Parity(
            "rewards/weights",
            "Several rewards are weighted and summed before they are compared. The weights need not sum to 1.",
            TWO.but(reward_weights=[-0.5, 2.0], scale_rewards="none"),
            {
                "no weights": TWO.but(scale_rewards="none"),
                "weights that sum to 1": TWO.but(reward_weights=[-1 / 3, 4 / 3], scale_rewards="none"),
            },
        ),
        Parity(
            "rewards/unscored",
            "A completion that no function scores is left out of its group, and is not a zero.",
            BASE.but(rewards=("sometimes",)),
            {"None as zero": BASE.but(rewards=("sometimes_zero",))},
        ),
        Parity(
            "rewards/mostly-unscored",
            "A group with one reward or none gives no gradient, and the rollout's spread leaves out the unscored.",
            FOUR_GROUPS.but(rewards=("seldom",), learning_rate=2.0, scale_rewards="batch"),
            {"the group's spread": FOUR_GROUPS.but(rewards=("seldom",), learning_rate=2.0, scale_rewards="group")},
        ),
        Parity(
            "rewards/partly-scored",
            "A function that returns None adds nothing to a completion that another scores.",
            PARTLY,
            {"the first reward alone": BASE},
        ),
        Parity(
            "rewards/normalize-then-sum",
            "Each reward is standardised in its group, and their weighted sum over the rollout.",
            EACH,
            {
                "summing first": EACH.but(multi_objective_aggregation="sum_then_normalize"),
                "None as zero": EACH.but(rewards=("spread", "sometimes_zero")),
                "no weights": EACH.but(reward_weights=[1.0, 1.0]),
            },
        ),
        Parity(
            "rewards/normalize-then-sum-unscored",
            "A completion that no function scores is left out of both normalisations.",
            EACH.but(rewards=("seldom", "sometimes")),
            {"None as zero": EACH.but(rewards=("seldom", "sometimes_zero"))},
        ),
        Parity(
            "rewards/flat-group",
            "A group of equal rewards gives no gradient, but its tokens still count in the normaliser.",
            FLAT,
            {"the flat group dropped": FLAT.but(per_device_train_batch_size=4)},
        ),
        Parity(
            "rewards/flat-group-rounding",
            "Nor does a group of equal rewards whose mean is rounded, as that of eight times 0.1 is.",
            EQUAL,
            {"rewards that differ": EQUAL.but(rewards=("spread",))},
        ),
        Parity(
            "rewards/tiny-spread",
            "1e-4 is added to the standard deviation.",
            BASE.but(rewards=("nearly_flat",)),
            {"no scaling": BASE.but(rewards=("nearly_flat",), scale_rewards="none")},
        ),
        Parity(
            "rewards/large-offset",
            "Adding 100 to every reward changes nothing.",
            BASE.but(rewards=("offset",)),
            {"no scaling": BASE.but(rewards=("offset",), scale_rewards="none")},
        ),
        Parity(
            "rewards/outlier",
            "One reward far above its equal siblings is neither clipped nor dropped.",
            BASE.but(rewards=("outlier",), num_generations=8, per_device_train_batch_size=16, scale_rewards="group"),
            {"no outlier": FLAT.but(num_generations=8, per_device_train_batch_size=16)},
        ),
        Parity(
            "rewards/outlier-unscaled",
            "An advantage in the hundreds is not clamped.",
            BASE.but(rewards=("outlier",), scale_rewards="none", learning_rate=0.001),
            {"the group's spread": BASE.but(rewards=("outlier",), scale_rewards="group", learning_rate=0.001)},
        ),
    ),
    Parity(
        "rewards/shuffled",
        "With a shuffled dataset, a group is still one prompt's, and an epoch still takes each row once.",
        SHUFFLED,
        {"half the step": SHUFFLED.but(learning_rate=0.125)},
    ),
    Parity(
        "rewards/text",
        "A reward function gets each completion's text, without special tokens, and the matching prompt.",
        BASE.but(reads_text=True, recording=Recording(junk=False)),
        {"another reward": BASE.but(rewards=("brevity",))},
    ),
    Parity(
        "rewards/dynamic-sampling",
        "A group of equal rewards is replaced by one from the next prompts, for a bounded number of tries.",
        FLAT.but(dynamic_sampling_tries=1, max_steps=2),
        {"no replacement": FLAT.but(max_steps=2)},
        metrics=("dynamic_sampling/tries", "dynamic_sampling/flat_groups_left", "num_tokens"),
    ),
    Parity(
        "rewards/flat-group-kl",
        "A group of equal rewards still has its KL term.",
        FLAT.but(beta=0.5, max_steps=2),
        {"no KL": FLAT.but(max_steps=2)},
    ),
    Parity(
        "rewards/repeated-prompt",
        "Two rows with the same prompt make two groups.",
        SAME_PROMPT,
        {"one group": SAME_PROMPT.but(num_generations=8)},
    ),
    Parity(
        "rewards/large-group",
        "A group that spans four micro-batches has one baseline.",
        BASE.but(num_generations=16, per_device_train_batch_size=4, gradient_accumulation_steps=4),
        {"groups of a micro-batch": FOUR_GROUPS},
    ),
    Parity(
        "rewards/streamed",
        "Each row of a streaming dataset makes a separate group.",
        BASE.but(streamed=True, max_steps=2),
        {"groups of two": BASE.but(num_generations=2, max_steps=2)},
    ),
    Parity(
        "rewards/rloo-unscored",
        "An unscored completion is in no baseline, and one with no scored sibling has no advantage.",
        RLOO.but(rewards=("seldom",), per_device_train_batch_size=16),
        {"other rewards": RLOO.but(rewards=("sometimes_zero",), per_device_train_batch_size=16)},
    ),
    Parity(
        "rewards/rloo-normalised",
        "Rewards are clipped first, and advantages are standardised over the rollout last.",
        RLOO_CLIPPED.but(beta=0.2, max_steps=2),
        {
            "unclipped rewards": RLOO.but(normalize_advantages=True, beta=0.2, max_steps=2),
            "no standardising": RLOO_CLIPPED.but(normalize_advantages=False, beta=0.2, max_steps=2),
        },
    ),
]
