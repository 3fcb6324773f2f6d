"""What a long run needs around the core: FSDP, vLLM, offloading and checkpoints. Start at `trainer.py`."""

from importlib.util import find_spec

if find_spec("grpo_runtime") is None:
    raise ModuleNotFoundError(
        "GRPOTrainer and the other extras need grpo_runtime, which comes with grpo-conformance. "
        "Install that, or use Trainer and Config, which stand alone.",
        name="grpo_runtime",
    )
