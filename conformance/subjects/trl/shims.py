"""All that is replaced so that TRL can shard and sync on a CPU."""

import inspect
import os
import sys
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch.distributed.fsdp
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from ...api.job import Job
from ...api.settings import Settings
from ...fixtures.vllm.receiver import Receiver
from ...fixtures.vllm.traffic import COMPLETIONS
from ...private.hooks import before

# As `accelerate launch` sets them
FSDP2 = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP"}
FSDP2 |= {"FSDP_RESHARD_AFTER_FORWARD": "true", "FSDP_STATE_DICT_TYPE": "FULL_STATE_DICT"}


def replaced() -> dict[str, str]:
    if Settings.current().device != "cpu":
        return {"NCCL between the trainer and vLLM": "a strict receiver"}
    return {
        "NCCL": "gloo between ranks, and a strict receiver between the trainer and vLLM",
        "accelerate's refusal of FSDP2 on a CPU": "its path for a GPU",
    }


def use_fsdp2(stack: ExitStack, job: Job) -> None:
    def as_on_gpus(*_: Any, fsdp_plugin: Any = None, **__: Any) -> None:
        if fsdp_plugin:
            PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU

    def on_the_cpu(fully_shard: Any, module: Any, **options: Any) -> Any:
        return fully_shard(module, **options | {"mesh": init_device_mesh("cpu", (job.devices,))})

    stack.enter_context(patch.dict(os.environ, FSDP2))
    if job.device != "cpu":
        return
    before(stack, AcceleratorState, "__init__", as_on_gpus)
    sharding = partial(on_the_cpu, torch.distributed.fsdp.fully_shard)
    stack.enter_context(patch.object(torch.distributed.fsdp, "fully_shard", sharding))


def sync_without_nccl(stack: ExitStack, job: Job) -> None:
    """TRL still chooses when to sync, gathers, merges and names each weight, and clears the prefix cache."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("trl.")]
    client_class = client_for(job, next(vars(each)["VLLMClient"] for each in modules if "VLLMClient" in vars(each)))
    if not torch.cuda.is_available():  # For NCCL, some releases ask for a GPU and move a shard to it.
        stack.enter_context(patch.object(torch.cuda, "current_device", lambda: 0))
        stack.enter_context(patch.object(DTensor, "is_cpu", False))
    for module in modules:
        for name, value in {"VLLMClient": client_class, "is_vllm_available": lambda *_, **__: True}.items():
            if name in vars(module):
                stack.enter_context(patch.object(module, name, value))


def client_for(job: Job, stock_class: Any) -> type:
    receiver = Receiver(job.options["vllm_server_base_url"], job.model_path)

    class Client(stock_class):
        def init_communicator(self, *_: Any, **__: Any) -> None:
            """There is none."""

        def update_named_param(self, name: str, weights: Any) -> None:
            receiver.receive([(name, weights)])

        def update_named_params(self, _: Any, named_params: Any) -> None:
            receiver.receive(named_params)

        def reset_prefix_cache(self) -> None:
            receiver.load()
            super().reset_prefix_cache()

        def generate(self, *args: Any, **kwargs: Any) -> Any:
            receiver.load()
            return super().generate(*args, **kwargs)

    class OlderClient(Client):
        """Before TRL spoke vLLM's own protocol, it had a server of its own. This makes the same calls of vLLM's."""

        def check_server(self, *_: Any, **__: Any) -> None:
            receiver.server.require("/health")

        def reset_prefix_cache(self) -> None:
            receiver.load()
            receiver.server.require("/reset_prefix_cache", {})

        def generate(self, prompts: list[Any], generation_kwargs: Any = None, **options: Any) -> Any:
            receiver.load()
            tokenizer, server = job.load_tokenizer(), receiver.server
            ids = [tokenizer.encode(each) if isinstance(each, str) else each for each in prompts]
            body = {name: options[name] for name in ("n", "temperature", "top_p", "top_k", "min_p", "max_tokens")}
            body |= {"model": server.require("/v1/models")["data"][0]["id"], "prompt": ids, "logprobs": 0}
            choices = server.require(COMPLETIONS, body | {"return_token_ids": True} | (generation_kwargs or {}))
            return as_the_older_server_replies(stock_class, ids, choices["choices"])

    return Client if COMPLETIONS in inspect.getsource(import_module(stock_class.__module__)) else OlderClient


def as_the_older_server_replies(client_class: Any, prompt_ids: list[list[int]], choices: list[Any]) -> Any:
    signature, completions = inspect.signature(client_class.generate), [each["token_ids"] for each in choices]
    if "dict" not in str(signature.return_annotation):
        return completions
    log_probs = [each["logprobs"]["token_logprobs"] for each in choices]
    if "logprobs" in signature.parameters:  # A list for each token, of the likeliest
        log_probs = [[[value] for value in row] for row in log_probs]
    return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": log_probs}
