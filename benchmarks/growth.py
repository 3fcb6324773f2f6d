"""How a step's time and memory grow with ten times each size, and whether memory stays flat over a long run.

On a narrow 4-layer Llama with LoRA, each case in a fresh process. Completions always run to their full length.
On a GPU the memory is that of torch's allocator, and elsewhere that of the process.
"""

import argparse
import ctypes
import multiprocessing
import random
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import torch

BASE = {"prompt": 64, "completion": 32, "group": 8, "vocabulary": 10_000}
LONG_RUN = {"prompt": 16, "completion": 4, "group": 4, "vocabulary": 1000}
WARM_STEPS = 2


def mebibytes(name: str) -> int:
    return next(int(line.split()[1]) >> 10 for line in Path("/proc/self/status").open() if line.startswith(name))


def reset_peak(on_gpu: bool) -> int:
    """Compiling has raised it. Gives the MiB that are held now."""
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated() >> 20
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return mebibytes("VmRSS")


def peak(on_gpu: bool) -> int:
    return torch.cuda.max_memory_allocated() >> 20 if on_gpu else mebibytes("VmHWM")


def run(sizes: dict[str, int], steps: int, backend: str, use_cpu: bool) -> list[tuple[float, int, int]]:
    """For each step: its seconds, the memory after it, and how far it rose above the memory before it."""
    from peft import LoraConfig

    from conformance.fixtures.models import build_model, build_tokenizer
    from neuron_impl import NeuronGRPOConfig, NeuronGRPOTrainer
    from scenarios.kinds import Model

    shape = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32, "num_hidden_layers": 4}
    model = build_model(Model(vocabulary=sizes["vocabulary"]).but(**shape, max_position_embeddings=2048))
    words = [f"w{index}" for index in range(10, 1000)]
    rows = [{"prompt": " ".join(random.Random(row).choices(words, k=sizes["prompt"] - 1))} for row in range(steps)]
    config = NeuronGRPOConfig(
        backend=backend,
        use_cpu=use_cpu,
        num_generations=sizes["group"],
        per_device_train_batch_size=sizes["group"],
        max_completion_length=sizes["completion"],
        max_steps=steps,
        logging_strategy="no",
        save_strategy="no",
        disable_tqdm=True,
    )

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [sum(ids) % 101 for ids in completion_ids]

    arguments = {"processing_class": build_tokenizer(size=sizes["vocabulary"])}
    adapter = LoraConfig(r=8, target_modules="all-linear")
    trainer = NeuronGRPOTrainer(model, reward, config, rows, peft_config=adapter, **arguments)
    if not use_cpu and trainer.backend.hardware != "CUDA":
        raise SystemExit(f"--device cuda, but backend={backend!r} is on {trainer.backend.hardware}.")
    trainer.generator.stop_ids = trainer.generator.sampler.stop_ids = ()  # type: ignore[attr-defined]
    found, on_gpu = [], trainer.backend.hardware == "CUDA"
    for _ in range(steps):
        before, started = reset_peak(on_gpu), time.perf_counter()
        trainer.loop.step()
        trainer.backend.wait()
        found.append((time.perf_counter() - started, before, peak(on_gpu) - before))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", help="by default xla, or eager on a GPU")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    options = parser.parse_args()
    use_cpu = options.device == "cpu"
    backend = options.backend or ("xla" if use_cpu else "eager")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["neuron_impl.trainer", "conformance.fixtures.models"])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        print("| Sizes | Step, s | Memory that a step adds, MiB |\n| --- | --- | --- |")
        for name in (None, *BASE):
            sizes = BASE | ({name: 10 * BASE[name]} if name else {})
            seconds, _, added = zip(
                *pool.submit(run, sizes, WARM_STEPS + 3, backend, use_cpu).result()[WARM_STEPS:], strict=True
            )
            title = f"{name} {sizes[name]:,}" if name else ", ".join(f"{each} {size:,}" for each, size in BASE.items())
            print(f"| {title} | {median(seconds):.2f} | {max(added)} |", flush=True)
        held = [memory for _, memory, _ in pool.submit(run, LONG_RUN, 501, backend, use_cpu).result()]
        print("MiB held after", ", ".join(f"step {step}: {held[step]}" for step in (10, 100, 300, 500)))


if __name__ == "__main__":
    main()
