"""The time from the start of a process to a held-out accuracy, on the task of examples/arithmetic.py.

The clock runs through imports, loading and compiling. It stops while the accuracy is measured.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from runpy import run_path
from typing import Any

import psutil

EXAMPLES = Path(__file__).parents[1] / "examples"
SIDES = ("trl", "auto", "eager", "compile", "xla")


def train(side: str, target: float, every: int, steps: int, folder: str) -> None:
    from datasets import Dataset
    from transformers import PrinterCallback, TrainerCallback

    sys.path.insert(0, str(EXAMPLES))
    example = run_path(str(EXAMPLES / "arithmetic.py"))
    rows, held_out = example["split_sums"]()
    options = example["OPTIONS"] | {"output_dir": folder, "max_steps": steps, "seed": 0, "bf16": False}
    options |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "activation_checkpointing": False}
    if side == "trl":
        from trl import GRPOConfig, GRPOTrainer
    else:
        from neuron_impl import NeuronGRPOConfig as GRPOConfig
        from neuron_impl import NeuronGRPOTrainer as GRPOTrainer

        options["backend"] = side
    started = psutil.Process().create_time()

    def check(args: Any, state: Any, control: Any, **_: Any) -> None:
        nonlocal started
        if state.global_step % every == 0:
            seconds = time.time() - started
            trainer.save_model(folder)
            accuracy = example["accuracy"](folder, held_out)
            print(f"{side}: {accuracy:.1%} after {state.global_step} steps and {seconds:.0f} s", flush=True)
            control.should_training_stop |= accuracy >= target
            started = time.time() - seconds

    callback = TrainerCallback()
    callback.on_step_end = check
    arguments = example["MODEL"], example["bare_answer"], GRPOConfig(**options), Dataset.from_list(rows)
    trainer = GRPOTrainer(*arguments, callbacks=[callback], peft_config=example["LORA"])
    trainer.remove_callback(PrinterCallback)
    trainer.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sides", nargs="+", choices=SIDES)
    parser.add_argument("--target", type=float, default=0.9, help="default: %(default)s")
    parser.add_argument("--every", type=int, default=5, metavar="STEPS", help="between two measurements")
    parser.add_argument("--steps", type=int, default=20, help="at most")
    options = parser.parse_args()
    if min(options.every, options.steps) < 1 or options.every > options.steps:
        parser.error("--every must be from 1 to --steps.")
    if len(options.sides) > 1:
        flags = [f"--{name}={getattr(options, name)}" for name in ("target", "every", "steps")]
        for side in options.sides:
            subprocess.run([sys.executable, __file__, side, *flags], check=True)
        return
    os.environ |= {"USE_TORCH_XLA": "0", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        train(options.sides[0], options.target, options.every, options.steps, folder)


if __name__ == "__main__":
    main()
