"""Kill a real vLLM server in the middle of a run and start it again. The run must end as an unbroken one does."""

import argparse
import tempfile
import warnings
from pathlib import Path
from threading import Thread
from typing import Any

import torch

from conformance.fixtures.models import build_model, build_tokenizer
from reference import GRPOConfig, GRPOTrainer
from scenarios.runs import SERVED

from .vllm_server import Server

STEPS, CALLS_TO_STRIKE = 4, {"/collective_rpc": 5, "/v1/completions": 7}


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(ids) % 7 for ids in completion_ids]


def trained(server: Server, folder: Path, strike_at: str | None = None) -> torch.Tensor:
    config = GRPOConfig(
        output_dir=str(folder),
        use_cpu=True,
        use_vllm=True,
        vllm_server_base_url=server.url,
        vllm_server_timeout=600,
        num_generations=4,
        per_device_train_batch_size=4,
        max_completion_length=6,
        max_steps=STEPS,
        optim="sgd",
        learning_rate=0.1,
    )
    rows = [{"prompt": f"w{10 + index} w{20 + index}"} for index in range(STEPS)]
    trainer = GRPOTrainer(build_model(SERVED), reward, config, rows, processing_class=build_tokenizer())
    assert trainer.server
    client, calls = trainer.server.engine.client, []
    call = client.call

    def restart() -> None:
        server.kill()
        server.start()

    def striking(path: str, *rest: Any) -> Any:
        calls.append(path)
        if path == strike_at and calls.count(path) == CALLS_TO_STRIKE[path]:
            Thread(target=restart).start()  # While the call is on its way
        return call(path, *rest)

    client.call = striking  # type: ignore[assignment]
    with warnings.catch_warnings(record=True) as retries:
        warnings.simplefilter("always")
        trainer.train()
    if strike_at and not any("Trying again" in str(each.message) for each in retries):
        raise SystemExit(f"The kill at {strike_at} went unnoticed.")
    return torch.cat([weight.detach().flatten() for weight in trainer.model.parameters()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="of an environment that has vLLM")
    python = parser.parse_args().python
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        build_model(SERVED).save_pretrained(folder / "model")
        build_tokenizer().save_pretrained(folder / "model")
        with Server(python, str(folder / "model"), Path("reports/vllm-crash.log"), takes_adapters=False) as server:
            unbroken = trained(server, folder / "unbroken")
            for index, path in enumerate(CALLS_TO_STRIKE):
                gap = (trained(server, folder / str(index), path) - unbroken).abs().max().item()
                print(f"Killed during {path}: the weights end {gap:.1e} from the unbroken run's.")
                if not gap < 1e-6:
                    raise SystemExit(1)


if __name__ == "__main__":
    main()
