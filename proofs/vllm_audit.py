"""Audit a run of each trainer that samples from a real vLLM server: python -m proofs.vllm_audit URL [--lora]"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from peft import LoraConfig

import conformance
from conformance.fixtures.models import build_model, build_tokenizer
from grpo_cli.audit import main as audit
from neuron_impl import NeuronGRPOConfig, NeuronGRPOTrainer
from reference import GRPOConfig, GRPOTrainer
from scenarios.runs import SERVED

from .vllm_crash import reward

ROWS = [{"prompt": f"w{10 + index} w{20 + index}"} for index in range(4)]
OPTIONS: dict[str, Any] = {"max_completion_length": 6, "max_steps": 3, "learning_rate": 0.01, "temperature": 0.8}


def main(url: str, lora: str = "") -> int:
    trainers: list[Any] = [(GRPOTrainer, GRPOConfig, {}), (NeuronGRPOTrainer, NeuronGRPOConfig, {"backend": "eager"})]
    statuses = []
    for trainer_class, config_class, own in trainers:
        with TemporaryDirectory() as name:
            served = {"use_vllm": True, "vllm_server_base_url": url, "vllm_sync": "adapter" if lora else "auto"}
            adapter = LoraConfig(r=8, target_modules="all-linear") if lora else None
            config = config_class(output_dir=f"{name}/run", use_cpu=True, bf16=False, **OPTIONS | served | own)
            trainer = trainer_class(
                build_model(SERVED), reward, config, ROWS, processing_class=build_tokenizer(), peft_config=adapter
            )
            conformance.record(trainer, trace := Path(name, "trace"))
            trainer.train()
            statuses.append(audit([str(trace)]))
    return max(statuses)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
