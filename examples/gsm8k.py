"""A usual TRL script: LoRA on GSM8K. It knows nothing of audits.

grpo-audit --run examples/gsm8k.py [--bf16] [--trainer neuron_impl]

GSM8K is by Cobbe et al. (arXiv:2110.14168), under the MIT licence. The sizes suit a CPU.
"""

import os

os.environ.setdefault("USE_TORCH_XLA", "0")  # Or TRL would move to XLA, wherever torch-xla is installed.

import argparse
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from datasets import load_dataset
from peft import LoraConfig
from rewards import final_number, near_number


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trainer", choices=["trl", "neuron_impl", "reference"], default="trl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", help="a JSON Lines file with `question` and `answer`; default: GSM8K on the Hub")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--max_completion_length", type=int, default=64)
    parser.add_argument("--gradient_accumulation_steps", type=int, default=1, help="each has 8 completions")
    parser.add_argument("--beta", type=float, default=0.0)
    parser.add_argument("--max_steps", type=int, default=200)
    parser.add_argument("--output_dir", default="trainer_output/gsm8k")
    return parser


def build_trainer(argv: Sequence[str] | None = None) -> Any:
    options = vars(parser().parse_args(argv))
    name, model, data = (options.pop(each) for each in ("trainer", "model", "data"))
    module, prefix = import_module(name), "Neuron" if name == "neuron_impl" else ""
    rows = load_dataset("json", data_files=data) if data else load_dataset("openai/gsm8k", "main")
    prompts = rows["train"].map(lambda row: {"prompt": [{"role": "user", "content": row["question"]}]})
    config = getattr(module, f"{prefix}GRPOConfig")(
        num_generations=4,
        per_device_train_batch_size=8,
        learning_rate=1e-4,
        reward_weights=[1.0, 0.5],
        use_cpu=not torch.accelerator.is_available(),
        **options,
    )
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
    return getattr(module, f"{prefix}GRPOTrainer")(
        model, [final_number, near_number], config, prompts, peft_config=lora
    )


if __name__ == "__main__":
    trainer = build_trainer()
    trainer.train()
    trainer.save_model()
