"""Activation offloading, and the names of a model whose layers are wrapped."""

from dataclasses import replace

from ..kinds import Model, Offload, Parity, Run
from ..recordings import NEVER_STOPS, Recording
from ..runs import BASE, LORA, RLOO

KEPT = {"activation_checkpointing": False}
OFFLOADED = BASE.but(activation_offloading=True, tuning=KEPT)
# Four completions of 256 tokens, on a model that is deep enough for its layers to outweigh its head
LONG = OFFLOADED.but(
    model=Model(lora=True).but(num_hidden_layers=6, max_position_embeddings=512),
    recording=Recording((3,), (NEVER_STOPS,)),
    per_device_train_batch_size=4,
    max_completion_length=256,
)
CHECKPOINTED = Model(wrappers=("checkpoint",))
NESTED = ("checkpoint", "compile")


def against_half_a_step(name: str, claim: str, run: Run) -> Parity:
    return Parity(name, claim, run, {"half the step": run.but(learning_rate=run.options["learning_rate"] / 2)})


SCENARIOS = [
    against_half_a_step(
        "offload/full", "Views, transposes and tensors that share storage come back as they were saved.", OFFLOADED
    ),
    against_half_a_step(
        "offload/rloo", "RLOO offloads too, with LoRA.", RLOO.but(activation_offloading=True, tuning=KEPT, model=LORA)
    ),
    against_half_a_step(
        "offload/checkpointed",
        "Offloading changes nothing under activation checkpointing.",
        OFFLOADED.but(model=CHECKPOINTED, tuning={"activation_checkpointing": True}),
    ),
    Offload(
        "offload/bytes",
        "At 1,024 tokens at most 30% of the saved bytes stay behind, and no weight is offloaded.",
        LONG,
        {"half the step": LONG.but(learning_rate=0.125)},
    ),
    against_half_a_step(
        "offload/names",
        "A model whose layers are wrapped twice is saved under its unwrapped parameter names.",
        BASE.but(model=Model(wrappers=NESTED).but(tie_word_embeddings=True), saves=True),
    ),
    against_half_a_step(
        "offload/adapter-names",
        "So is an adapter, with the trained copy of a module in modules_to_save, and not the stale one.",
        BASE.but(model=replace(LORA, wrappers=NESTED, modules_to_save=("lm_head",)), saves=True),
    ),
]
