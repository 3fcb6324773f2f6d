"""Which tokens are the prompt, which are the completion, and which are neither."""

from .kinds import Model, Parity
from .recordings import NEVER_STOPS, Recording
from .runs import BASE
from .vocabulary import END_OF_TURN, EOS

TWO_STOPS = BASE.but(recording=Recording(stops=(EOS, END_OF_TURN)))
MASKED = BASE.but(mask_truncated_completions=True)
FIRST_STEP_TRUNCATED = Recording(completion_lengths=(*[NEVER_STOPS] * 8, 8, 1, 5, 3, 7))

SCENARIOS = [
    Parity(
        "masks/every-stop-token",
        "A completion ends at the first of any stop token that the model declares.",
        TWO_STOPS.but(model=Model(stop_ids=(EOS, END_OF_TURN))),
        {"only the tokenizer's": TWO_STOPS},
    ),
    Parity(
        "masks/chat",
        "A chat gets its template and one BOS, and a reply ends where the template ends one.",
        BASE.but(recording=Recording(chat=True, stops=(END_OF_TURN,))),
        {"no template": BASE.but(recording=Recording(stops=(END_OF_TURN,)))},
    ),
    Parity(
        "masks/truncated",
        "mask_truncated_completions drops what never stopped, but not what stopped on the last token.",
        MASKED,
        {"kept": BASE},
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
        {"kept": BASE.but(recording=FIRST_STEP_TRUNCATED, max_steps=2)},
    ),
    Parity(
        "masks/truncated-per-completion",
        "A completion with no tokens left still counts in the mean over completions.",
        MASKED.but(loss_type="grpo"),
        {"kept": BASE.but(loss_type="grpo")},
    ),
]
