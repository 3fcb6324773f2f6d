"""Which tokens are the prompt, which are the completion, and which are neither."""

from .kinds import Model, Parity
from .recordings import Recording
from .runs import BASE
from .vocabulary import END_OF_TURN, EOS

TWO_STOPS = BASE.but(recording=Recording(stops=(EOS, END_OF_TURN)))
MASKED = BASE.but(mask_truncated_completions=True)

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
        "masks/truncated-per-completion",
        "A completion with no tokens left still counts in the mean over completions.",
        MASKED.but(loss_type="grpo"),
        {"kept": BASE.but(loss_type="grpo")},
    ),
]
