"""A trainer as people run it: with every option at its default, but for the few that a scenario is about."""

from ..kinds import Distribution, Parity, Run
from ..recordings import Recording
from ..runs import BASE
from .sampling import MANY

RUN = BASE.but(at_defaults=True, max_steps=3)
HALVES = RUN.but(per_device_train_batch_size=4, gradient_accumulation_steps=2)
SHORT = Recording(completion_lengths=(5, 1, 3, 2, 4))


def at_defaults(name: str, claim: str, run: Run, **changes: dict[str, object]) -> Parity:
    controls = {name.replace("_", " "): run.but(**each) for name, each in changes.items()}
    return Parity(f"defaults/{name}", claim, run, controls)


SCENARIOS = [
    at_defaults(
        "steps",
        "With no option set, a trainer does what it says that its defaults are.",
        RUN,
        other_groups={"num_generations": 2},
    ),
    at_defaults(
        "accumulated", "So it does over two micro-batches.", HALVES, one_micro_batch={"gradient_accumulation_steps": 1}
    ),
    at_defaults(
        "reused",
        "So it does on a second pass over a rollout.",
        RUN.but(num_iterations=2, max_steps=4),
        one_pass={"num_iterations": 1},
    ),
    at_defaults("kl", "Setting beta alone gives a KL term.", RUN.but(beta=0.5), no_KL={"beta": 0.0}),
    at_defaults(
        "gradient-clipping",
        "Setting the gradient's limit alone changes it.",
        RUN.but(max_grad_norm=0.3, learning_rate=1.0),
        a_limit_of_1={"max_grad_norm": 1.0},
    ),
    at_defaults(
        "dr-grpo",
        "Asking for Dr. GRPO alone divides by max_completion_length.",
        HALVES.but(loss_type="dr_grpo", scale_rewards="none", recording=SHORT),
        the_longest_completion={"max_completion_length": 5},
    ),
    Distribution(
        "defaults/sampling",
        "With no option set, a completion is the tokens that were drawn, at the default temperature and filters.",
        MANY.but(at_defaults=True, num_generations=64, per_device_train_batch_size=64),
        {"a temperature of 0.6": {"temperature": 0.6}},
    ),
    Distribution(
        "defaults/filters",
        "With only a high temperature set, even the least likely tokens are drawn, unless a filter is declared.",
        MANY.but(at_defaults=True, num_generations=64, per_device_train_batch_size=64, temperature=4.0),
        {"transformers' top_k of 50": {"top_k": 50}},
    ),
]
