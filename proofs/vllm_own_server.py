"""Episodes and stop strings, on a real vLLM that the run starts: python -m proofs.vllm_own_server PYTHON"""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from peft import LoraConfig

from conformance.fixtures.bpe import bpe_tokenizer
from conformance.fixtures.episodes import add
from conformance.fixtures.models import build_model
from neuron_impl import NeuronGRPOConfig, NeuronGRPOTrainer
from scenarios.topics.episodes import MODEL

from .vllm_server import SMALL, UNCOMPILED

SERVED = MODEL.but(head_dim=32)
# Any reply with a "t" in it calls the tool, so that a random model has episodes.
CALL = {"type": "function", "function": {"name": "add", "arguments": {"to": 2}}}
CALLS = {"open": "t", "close": "<|end|>", "repeats": True, "content": "text", "transform": CALL}


def main(python: str) -> None:
    os.environ |= SMALL | UNCOMPILED
    with TemporaryDirectory() as folder:
        build_model(SERVED).save_pretrained(model := Path(folder, "model"))
        bpe_tokenizer(SERVED).save_pretrained(model)
        tokenizer = bpe_tokenizer(SERVED).from_pretrained(model)
        tokenizer.response_template["fields"]["tool_calls"] = CALLS
        config = NeuronGRPOConfig(
            f"{folder}/run",
            use_vllm=True,
            vllm_python=python,
            backend="eager",
            use_cpu=True,
            save_strategy="no",
            max_steps=2,
            logging_steps=1,
            learning_rate=0.01,
            max_completion_length=64,
            generation_kwargs={"stop": ["e", "o"]},
        )
        trainer = NeuronGRPOTrainer(
            model,
            lambda completion_ids, **_: [sum(ids) % 7 for ids in completion_ids],
            config,
            [{"prompt": [{"role": "user", "content": text}]} for text in ("add two", "the sum")],
            processing_class=tokenizer,
            peft_config=LoraConfig(r=4, target_modules="all-linear"),
            tools=[add],
        )
        trainer.train()
    log = trainer.state.log_history[1]
    checks = {
        "tools were called": log["tools/call_frequency"] > 0,
        "stop strings ended turns": log["completions/clipped_ratio"] < 1,
        "the server had the weights of step 1": log["sampling/sampling_logp_difference/max"] < 1e-4,
        "the server has gone": not psutil.Process().children(recursive=True),
    }
    print(*(f"{'yes' if holds else 'NO':4}{what}" for what, holds in checks.items()), sep="\n")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main(sys.argv[1])
