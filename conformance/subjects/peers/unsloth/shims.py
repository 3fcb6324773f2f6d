"""All that is replaced in Unsloth. Import this before Unsloth and TRL."""

import os
from typing import Any
from unittest.mock import patch

from ....api.settings import environment
from ....fixtures.folders import new_folder
from ..stand_ins import NO_GPU, hide

REPLACED = {
    "FastLanguageModel and its Triton layers": "the plain model of transformers",
    "its sharing of a prompt within a group, which needs those layers": "a row for each completion",
    **({"its compiled kernels": "the same functions, run eagerly"} if NO_GPU else {}),
    "vLLM": "`generate`, which is its default",
    **NO_GPU,
    "its default 8-bit AdamW": "PyTorch's AdamW",
}
OPTIMIZER = {"optim": "adamw_torch"}

hide("vllm")
os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", UNSLOTH_AUTO_INSTALL="0", UNSLOTH_COMPILE_LOCATION=str(new_folder()))
os.environ["UNSLOTH_GRPO_PREFIX_GROUPER"] = "0"
if NO_GPU:
    os.environ.update(UNSLOTH_ALLOW_CPU="1", UNSLOTH_COMPILE_DISABLE="1", TORCHDYNAMO_DISABLE="1")

from unsloth.models import rl  # noqa: E402

if NO_GPU:  # It has then left TRL as it is. This is what it does on a GPU, for the one trainer.
    with (
        environment({"UNSLOTH_ALLOW_CPU": None}),
        patch.object(rl, "patch_trl_rl_trainers", lambda: rl._patch_trl_rl_trainers("grpo_trainer")),
    ):
        rl.PatchFastRL()


def as_its_model(model: Any) -> Any:
    """With the two methods that FastLanguageModel gives a model, and that the trainer calls."""
    model.for_training, model.for_inference = lambda **_: model.train(), model.eval
    return model


def precision(bf16: bool) -> dict[str, str]:
    """With bf16=False it would still mix precisions, unless it is told that the model is in bf16 already."""
    return {"UNSLOTH_MIXED_PRECISION": "float32" if bf16 else "bfloat16"}
