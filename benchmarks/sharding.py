"""The memory of each rank, from the start of its process, for one step of a model of 88M weights stored in bf16.

python benchmarks/sharding.py 4 --fsdp [--lora] [--bf16_base] [--zero1] [--tensor_parallel_size 2]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

MIB = 2**20
SIZES = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 22, "head_dim": 64}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2}


def memory(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def train(arguments: argparse.Namespace) -> None:
    from peft import LoraConfig

    from conformance.api.tensors import bytes_on_one_device, moments_of
    from neuron_impl import NeuronGRPOConfig, NeuronGRPOTrainer
    from neuron_impl.dry_run.memory import empty_model, estimate

    def watch() -> None:
        while True:
            peak[0] = max(peak[0], memory("RssAnon"))
            time.sleep(0.01)

    # Mapped pages of the checkpoint are the host's file cache, which the ranks share and the kernel may drop.
    imports, imports_mapped, peak = memory("RssAnon"), memory("VmRSS"), [0]
    threading.Thread(target=watch, daemon=True).start()
    config = NeuronGRPOConfig(
        backend="eager",
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
        logging_strategy="no",
        max_steps=1,
        num_generations=4,
        per_device_train_batch_size=4,
        max_completion_length=4,
        model_init_kwargs={"dtype": "bfloat16" if arguments.bf16_base else "float32"},
        **{name: getattr(arguments, name) for name in ("fsdp", "zero1", "tensor_parallel_size")},
    )
    lora = LoraConfig(r=8, target_modules="all-linear") if arguments.lora else None
    rows = [{"prompt": f"w{10 + row} w7 w8"} for row in range(8)]
    trainer = NeuronGRPOTrainer(
        arguments.model, lambda completion_ids, **_: list(map(sum, completion_ids)), config, rows, peft_config=lora
    )
    figures = {"peak of loading": peak[0] - imports, "with mapped pages": memory("VmHWM") - imports_mapped}
    trainer.train()
    figures |= {
        "weights": bytes_on_one_device(trainer.model.parameters()),
        "optimizer": bytes_on_one_device(moments_of(trainer.optimizer)),
        "peak of the run": peak[0] - imports,
        "estimate": estimate(empty_model(arguments.model, lora, trainer.args), trainer.args, 4, bf16=False).peak,
        "imports": imports,
    }
    ranks = trainer.ranks.all_gather(figures)
    trainer.accelerator.print(
        *(f"{name}: {max(each[name] for each in ranks) / MIB:.0f} MiB" for name in figures), sep=", "
    )


def launch(processes: int) -> None:
    from conformance.fixtures.models import build_model, build_tokenizer
    from scenarios.kinds import Model

    with tempfile.TemporaryDirectory() as folder:
        build_model(
            Model("qwen2", vocabulary=8000).but(**SIZES, **HEADS, tie_word_embeddings=True)
        ).bfloat16().save_pretrained(folder)
        build_tokenizer(size=8000).save_pretrained(folder)
        # glibc would otherwise keep freed blocks, and the peak would show its habits.
        environment = os.environ | {"USE_TORCH_XLA": "0", "MALLOC_MMAP_THRESHOLD_": "65536"}
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [*torchrun, f"--nproc-per-node={processes}", *sys.argv, "--model", folder]
        subprocess.run(command, env=environment, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("processes", type=int)
    parser.add_argument("--tensor_parallel_size", type=int, default=1)
    parser.add_argument("--model", help=argparse.SUPPRESS)
    for flag in ("--fsdp", "--zero1", "--lora", "--bf16_base"):
        parser.add_argument(flag, action="store_true")
    given = parser.parse_args()
    train(given) if given.model else launch(given.processes)
