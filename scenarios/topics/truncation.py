"""Prompt truncation. The sampler must be given exactly the ids that are then scored."""

from ..kinds import Parity
from ..recordings import Recording
from ..runs import BASE, RLOO
from ..vocabulary import ASSISTANT, BOS, END_OF_TURN, EOS, USER

# The prompts have 4, 12, 8, 15, 10, 6, 13 and 5 tokens: one of exactly this length, and shorter ones.
CUT = BASE.but(max_prompt_length=8, max_steps=2)
MARKERS = [BOS, USER, END_OF_TURN, ASSISTANT]
CHAT = CUT.but(recording=Recording(chat=True), protected_tokens=MARKERS)
# The pad token is protected too, and the shorter prompt of a rollout has more padding than the length.
PADDED = CUT.but(recording=Recording((3, 19, 7, 14), in_prompts=EOS), protected_tokens=[BOS, EOS, 0])
COUNTS = ("prompts/truncated", "prompts/truncated_ratio")

SCENARIOS = [
    Parity(
        "truncation/from-the-left",
        "A truncated prompt keeps its last tokens, and a short one all of them.",
        CUT,
        {"no cut": CUT.but(max_prompt_length=None), "one more token": CUT.but(max_prompt_length=9)},
    ),
    Parity(
        "truncation/chat-markers",
        "Protected chat markers stay, in order, and count towards the length.",
        CHAT,
        {"nothing protected": CHAT.but(protected_tokens=None), "BOS lost": CHAT.but(protected_tokens=MARKERS[1:])},
    ),
    Parity(
        "truncation/only-protected",
        "With as many protected tokens as the length, they alone stay.",
        CHAT.but(max_prompt_length=4),
        {"one more token": CHAT.but(max_prompt_length=5)},
    ),
    Parity(
        "truncation/protected-padding",
        "Padding does not count as protected, though its id is.",
        PADDED,
        {"a protected token lost": PADDED.but(protected_tokens=[BOS])},
    ),
    Parity(
        "truncation/count",
        "The truncated prompts are counted, and one of exactly the length is not.",
        CUT,
        {"no cut": CUT.but(max_prompt_length=None)},
        metrics=COUNTS,
    ),
    Parity(
        "truncation/rloo",
        "RLOO truncates its prompts in the same way.",
        RLOO.but(max_prompt_length=8, protected_tokens=[BOS]),
        {"nothing protected": RLOO.but(max_prompt_length=8)},
    ),
]
