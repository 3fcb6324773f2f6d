"""The fraction of a step that goes on syncing a real vLLM server, and the gap between the server and the trainer."""

import argparse
import random
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from peft import LoraConfig
from transformers import AutoTokenizer
from transformers.utils import cached_file

from neuron_impl import NeuronGRPOConfig, NeuronGRPOTrainer
from proofs.gpu import has_gpu
from proofs.vllm_server import Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KINDS = ("adapter", "merged")
PROMPT_WORDS, WARM_STEPS = 220, 1


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(ids) % 101 / 100 for ids in completion_ids]


def measure(url: str, kind: str, options: argparse.Namespace) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    words = [word for index in range(300, 3000) if (word := tokenizer.decode([index])).startswith(" ")]
    rows = [{"prompt": "".join(random.Random(row).choices(words, k=PROMPT_WORDS))} for row in range(options.steps)]
    with tempfile.TemporaryDirectory() as folder:
        config = NeuronGRPOConfig(
            folder,
            backend=options.backend,
            use_vllm=True,
            vllm_server_base_url=url,
            vllm_sync=kind,
            per_device_train_batch_size=8,
            max_completion_length=32,
            max_steps=options.steps,
            learning_rate=1e-3,
            logging_steps=1,
            save_strategy="no",
            activation_checkpointing=False,
        )
        adapter = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
        trainer = NeuronGRPOTrainer(MODEL, reward, config, rows, processing_class=tokenizer, peft_config=adapter)
        trainer.train()
    logs = [log for log in trainer.state.log_history if "step_time" in log]
    step, sync = (median(log[name] for log in logs[WARM_STEPS:]) for name in ("step_time", "sampling/sync_time"))
    gap = max(log["sampling/sampling_logp_difference/max"] for log in logs)
    print(f"\n{kind}: a sync takes {sync:.2f} s of a step's {step:.2f} s, or {sync / step:.1%}.", end=" ")
    print(
        f"The widest gap on a token is {gap:.1e}, and the limit became {trainer.server and trainer.server.limit:.1e}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="of an environment that has vLLM")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--dtype", default="bfloat16" if has_gpu() else "float32", help="of the server")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--steps", type=int, default=6)
    options = parser.parse_args()
    AutoTokenizer.from_pretrained(MODEL)
    folder = Path(cached_file(MODEL, "model.safetensors")).parent  # The server is kept offline.
    flags = (f"--dtype={options.dtype}", "--max-model-len=1024")
    with Server(options.python, str(folder), Path("reports/vllm-sync.log"), flags, threads=2) as server:
        server.wait_until_up()
        for kind in sorted(options.kinds):  # In this order, since merged weights replace the server's base
            measure(server.url, kind, options)


if __name__ == "__main__":
    main()
