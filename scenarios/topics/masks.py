"""Which tokens are the prompt, which are the completion, and which are neither."""

from ..kinds import Model, Parity
from ..recordings import NEVER_STOPS, Recording
from ..runs import BASE, RLOO_KL, TWICE
from ..vocabulary import ASSISTANT, END_OF_TURN, EOS, PAD, USER

TWO_STOPS = BASE.but(recording=Recording(stops=(EOS, END_OF_TURN)))
MASKED = BASE.but(mask_truncated_completions=True)
FIRST_STEP_TRUNCATED = Recording(completion_lengths=(*[NEVER_STOPS] * 8, 8, 1, 5, 3, 7))
EMPTY_HALF = BASE.but(
    recording=Recording(completion_lengths=(*[NEVER_STOPS] * 5, 1, 8, 5)),
    per_device_train_batch_size=2,
    gradient_accumulation_steps=4,
    loss_type="bnpo",
    top_entropy_quantile=0.63,
    entropy_coef=0.1,
)
TOOLS = BASE.but(recording=Recording(tools="masked"))
UNMASKED = Recording(tools="unmasked")
# Phi's head has a bias. A log-ratio above 88 overflows in fp32.
OVERFLOW = TWICE.but(model=Model("phi", shunned=(PAD, USER, ASSISTANT)), beta=0.5)
ALL_TOOLS = TWICE.but(
    recording=TOOLS.recording,
    importance_sampling_level="sequence",
    loss_type="grpo",
    epsilon=0.5,
    beta=0.5,
    mask_truncated_completions=True,
)
MASKED_TOOLS = TWICE.but(
    recording=TOOLS.recording,
    loss_type="bnpo",
    epsilon=0.9,
    entropy_coef=0.3,
    top_entropy_quantile=0.53,
    off_policy_mask_threshold=0.4,
    per_device_train_batch_size=16,
)
ALONE = BASE.but(
    max_completion_length=1, per_device_train_batch_size=1, gradient_accumulation_steps=4, loss_type="bnpo"
)
# Step 2 has no token left, and step 3 has one.
RLOO_TRUNCATED = RLOO_KL.but(
    recording=Recording(completion_lengths=(8, 1, 5, NEVER_STOPS, 3, 7, 2, 6, *[NEVER_STOPS] * 15, 1))
)

SCENARIOS = [
    Parity(
        "masks/every-stop-token",
        "A completion ends at the first of any stop token that the model declares.",
        TWO_STOPS.but(model=Model(stop_ids=(EOS, END_OF_TURN))),
        {"the tokenizer's EOS alone": TWO_STOPS},
    ),
    Parity(
        "masks/chat",
        "A chat gets its template and one BOS, and its reply reaches the rewards as a message.",
        BASE.but(model=Model(adds_bos=True), recording=Recording(chat=True, junk=False), reads_text=True),
        {"no template": BASE},
    ),
    Parity(
        "masks/end-of-turn",
        "A reply ends where the chat template ends one.",
        BASE.but(recording=Recording(chat=True, stops=(END_OF_TURN,))),
        {"no template": BASE.but(recording=Recording(stops=(END_OF_TURN,)))},
    ),
    Parity(
        "masks/bos",
        "A plain prompt gets the special tokens that its tokenizer adds.",
        BASE.but(model=Model(adds_bos=True), recording=Recording(writes_bos=False)),
        {"a template": BASE.but(recording=Recording(chat=True))},
    ),
    Parity(
        "masks/truncated",
        "mask_truncated_completions drops what never stopped, but not what stopped on the last token.",
        MASKED,
        {"truncated completions kept": BASE},
    ),
    Parity(
        "masks/truncated-kl",
        "A masked completion has no KL term either.",
        MASKED.but(beta=0.5, max_steps=2),
        {"no KL": MASKED.but(max_steps=2)},
    ),
    Parity(
        "masks/all-truncated",
        "A step in which every completion is masked moves nothing, and the run goes on.",
        MASKED.but(recording=FIRST_STEP_TRUNCATED, max_steps=2),
        {"truncated completions kept": BASE.but(recording=FIRST_STEP_TRUNCATED, max_steps=2)},
    ),
    Parity(
        "masks/truncated-per-completion",
        "A completion with no tokens left still counts in the mean over completions.",
        MASKED.but(loss_type="grpo"),
        {"truncated completions kept": BASE.but(loss_type="grpo")},
        function="objective",
    ),
    Parity(
        "masks/all-truncated-micro-batch",
        "A micro-batch with one token left, or none, holds under a token mean, an entropy quantile and a bonus.",
        EMPTY_HALF.but(mask_truncated_completions=True),
        {"truncated completions kept": EMPTY_HALF},
        function="objective",
    ),
    Parity(
        "masks/sampled-pad",
        "A pad token that the model sampled is a token like any other.",
        BASE.but(recording=Recording(in_completions=PAD)),
        {"an ordinary token there": BASE},
    ),
    Parity(
        "masks/eos-in-prompt",
        "A stop token in a prompt is read, also when it is the pad token, and ends nothing.",
        BASE.but(model=Model(pad_is_eos=True), recording=Recording(in_prompts=EOS)),
        {"an ordinary token there": BASE},
    ),
    Parity(
        "masks/one-token",
        "Completions of a single token are trained on.",
        TWICE.but(max_completion_length=1, beta=0.5),
        {"no KL": TWICE.but(max_completion_length=1)},
    ),
    Parity(
        "masks/one-token-alone",
        "A micro-batch of a single token is divided by 1, in the loss and in the entropy bonus.",
        ALONE.but(entropy_coef=0.3),
        {"no bonus": ALONE},
    ),
    Parity(
        "masks/overflow-in-padding",
        "A log-ratio that overflows in the padding reaches neither the loss nor the gradient.",
        OVERFLOW,
        {"no KL": OVERFLOW.but(beta=0.0)},
        function="objective",
    ),
    Parity(
        "masks/tool-tokens",
        "Tokens that env_mask marks as a tool's are read, but neither trained on nor counted.",
        TOOLS,
        {"tool tokens trained on": TOOLS.but(recording=UNMASKED)},
    ),
    Parity(
        "masks/tool-tokens-in-ratio",
        "A tool's tokens are in no ratio and no KL term, and a truncated episode is still masked whole.",
        ALL_TOOLS,
        {
            "tool tokens trained on": ALL_TOOLS.but(recording=UNMASKED),
            "truncated completions kept": ALL_TOOLS.but(mask_truncated_completions=False),
        },
    ),
    Parity(
        "masks/tool-tokens-in-masks",
        "A tool's tokens are in no quantile, no bonus, no off-policy mean and no micro-batch's count.",
        MASKED_TOOLS,
        {"tool tokens trained on": MASKED_TOOLS.but(recording=UNMASKED)},
    ),
    Parity(
        "masks/overflow-in-tool-tokens",
        "A log-ratio that overflows at a tool's token reaches neither the loss nor the gradient.",
        OVERFLOW.but(recording=TOOLS.recording),
        {"no KL": OVERFLOW.but(recording=TOOLS.recording, beta=0.0)},
    ),
    Parity(
        "masks/rloo-truncated",
        "A masked completion has no gradient and no KL penalty, and stays in its siblings' baselines.",
        RLOO_TRUNCATED.but(mask_truncated_completions=True),
        {"truncated completions kept": RLOO_TRUNCATED},
        metrics=("kl",),
    ),
]
