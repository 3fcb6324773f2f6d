"""The same rollouts from a real vLLM server, to set the sampling times beside."""

import json
import os
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer
from transformers.utils import cached_file

from proofs.vllm_server import Server

from .works import GROUP, Work


def sampling_seconds(
    python: str, model: str, works: dict[str, Work], rounds: int, bf16: bool
) -> dict[str, list[float]]:
    """Of the base model with no adapter, after one rollout to warm up."""
    tokenizer, folder = AutoTokenizer.from_pretrained(model), Path(cached_file(model, "config.json")).parent
    flags = (f"--dtype={'bfloat16' if bf16 else 'float32'}", "--max-model-len=1024")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    threads = torch.get_num_threads() if not torch.cuda.is_available() else os.cpu_count() or 1

    def complete(prompt: str, length: int) -> None:
        body = {"model": str(folder), "prompt": prompt, "max_tokens": length, "ignore_eos": True}
        request = urllib.request.Request(
            f"{server.url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with direct.open(request) as reply:
            if json.load(reply)["usage"]["completion_tokens"] != length:
                raise SystemExit("vLLM sampled another number of tokens than it was asked for.")

    def rollout(rows: list[dict[str, Any]], work: Work) -> float:
        started, prompts = time.perf_counter(), [row["prompt"] for row in rows for _ in range(GROUP)]
        with ThreadPoolExecutor(len(prompts)) as pool:
            list(pool.map(complete, prompts, work.lengths()))
        return time.perf_counter() - started

    found = {}
    with Server(python, str(folder), Path("reports/vllm-bench.log"), flags, threads, for_speed=True) as server:
        server.wait_until_up()
        for name, work in works.items():
            rows, size = work.rows(tokenizer, rounds + 1), work.prompts
            found[name] = [rollout(rows[start : start + size], work) for start in range(0, len(rows), size)][1:]
    return found
