"""Episodes of several turns, in which the trainer calls tools and environments itself."""

from dataclasses import replace

from ..kinds import Model, Parity, Run
from ..recordings import Recording
from ..runs import BASE
from ..text import SIZE, Tokenizer

MODEL = Model(tokenizer=Tokenizer(parses=True, calls_tools=True), vocabulary=SIZE)
TOOL_METRICS = ("tools/call_frequency", "tools/failure_frequency")


def episodes(*plans: str, **options: object) -> Run:
    recording = Recording(prompt_words=(2, 5, 3, 4), form="user", plans=plans)
    return BASE.but(model=MODEL, recording=recording, **{"max_completion_length": 80} | options)


def trained_on_answers(run: Run) -> dict[str, Run]:
    return {"the tools' tokens trained on": run.but(recording=replace(run.recording, trains_on_answers=True))}


ONE_CALL = episodes("one call", "no call", "a short call")
TURNS = episodes("two turns", "two calls at once", "no call")
FAILING = episodes("a tool that raises", "one call", "an unknown tool")
CUT = episodes("too long an answer", "no end after the answer", "one call", max_completion_length=48)
REUSED = episodes("one call", "no call", "two turns", loss_type="grpo", beta=0.3, num_iterations=2, max_steps=2)
COUNTING = episodes("counts twice", "no call", "counts once", max_steps=2)

SCENARIOS = [
    Parity(
        "episodes/tool-tokens",
        "The model reads a tool's answer, and is trained only on the tokens that it sampled, as it spelt them.",
        ONE_CALL,
        trained_on_answers(ONE_CALL),
        metrics=("completions/mean_length",),
    ),
    Parity(
        "episodes/turns",
        "Every call of a turn is answered in order, and an episode goes on until a turn makes none.",
        TURNS,
        {"one round of calls": TURNS.but(max_tool_calling_iterations=1)},
        metrics=TOOL_METRICS,
    ),
    Parity(
        "episodes/iteration-limit",
        "After max_tool_calling_iterations rounds of calls, the next turn ends the episode.",
        TURNS.but(max_tool_calling_iterations=1),
        {"no limit": TURNS},
    ),
    Parity(
        "episodes/failing-tool",
        "The model is shown the error of a tool that raises, or that does not exist, and goes on.",
        FAILING,
        trained_on_answers(FAILING),
        metrics=TOOL_METRICS,
    ),
    Parity(
        "episodes/length-limit",
        "max_completion_length counts the tools' tokens. An answer that does not fit is left out, and is the end.",
        CUT.but(mask_truncated_completions=True),
        {"truncated episodes trained on": CUT},
        metrics=("completions/clipped_ratio",),
    ),
    Parity(
        "episodes/kl-and-ratio",
        "A tool's tokens count in no ratio, in no KL term, and in no completion's length.",
        REUSED.but(learning_rate=0.05),
        trained_on_answers(REUSED.but(learning_rate=0.05)),
        metrics=("kl",),
    ),
    Parity(
        "episodes/environment",
        "Each episode has an environment to itself. It is reset first, adds to the prompt, and gives a reward.",
        COUNTING,
        trained_on_answers(COUNTING),
    ),
]
