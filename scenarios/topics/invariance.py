"""Changes that must not change the update. The subject makes the changed run, and the reference the plain one."""

from ..kinds import Model, Parity
from ..recordings import Recording
from ..runs import BASE

ALL_STOP = BASE.but(recording=Recording(completion_lengths=(8, 1, 5, 3, 7, 2, 6)))
UNSPLIT = BASE.but(per_device_train_batch_size=16, max_steps=2, beta=0.5)

SCENARIOS = [
    Parity(
        "invariance/padding",
        "Room for longer completions, which only adds padding, changes nothing.",
        ALL_STOP.but(max_completion_length=40),
        {"padding counted": ALL_STOP.but(max_completion_length=40, loss_type="dr_grpo")},
        same_as=ALL_STOP,
    ),
    Parity(
        "invariance/pad-is-eos",
        "The stop token is trained on when it is also the pad token.",
        BASE.but(model=Model(pad_is_eos=True)),
        {"stop token not a stop": BASE.but(recording=Recording(stops=(7,)))},
        same_as=BASE,
    ),
    Parity(
        "invariance/row-order",
        "The order of a rollout's prompts, and of each group, changes nothing.",
        UNSPLIT.but(recording=Recording(reversed_in_rollouts_of=4)),
        {"order across rollouts": UNSPLIT.but(recording=Recording(reversed_in_rollouts_of=8))},
        same_as=UNSPLIT,
    ),
    *(
        Parity(
            f"invariance/micro-batches-{loss_type.replace('_', '-')}",
            f"With {loss_type}, micro-batches that cut through groups change nothing.",
            UNSPLIT.but(loss_type=loss_type, per_device_train_batch_size=2, gradient_accumulation_steps=8),
            {"half the rollout": UNSPLIT.but(loss_type=loss_type, per_device_train_batch_size=8)},
            same_as=UNSPLIT.but(loss_type=loss_type),
        )
        for loss_type in ("dapo", "grpo", "dr_grpo")
    ),
    Parity(
        "invariance/small-rows",
        "Splitting groups over packed sequences, and logits into chunks, changes nothing.",
        UNSPLIT.but(tuning={"max_row_tokens": 32, "logit_chunk_tokens": 12}),
        {"groups cut in two": UNSPLIT.but(num_generations=2)},
    ),
    Parity(
        "invariance/no-checkpointing",
        "Turning activation checkpointing off changes nothing.",
        BASE.but(tuning={"activation_checkpointing": False}),
        {"half the step": BASE.but(learning_rate=0.125)},
    ),
]
