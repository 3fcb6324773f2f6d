"""All that is replaced in verl. Import this before verl."""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import torch
import torch.distributed as dist

from ....private.hooks import Hook, around
from ..base import join_process_group
from ..stand_ins import hide, run_ray_in_process

REPLACED = {
    "vLLM or SGLang, and the weight sync": "recorded completions",
    "Ray": "calls in one process, and gloo between ranks",
    "TransferQueue": "a dict",
    "the GPU": "the CPU, with FSDP2 and eager attention in place of FSDP 1 and FlashAttention",
    "CUDA's autocast": "the CPU's, with log-softmax in fp32 as there",
    "AutoTokenizer, and each family's way of joining turns": "the tokenizer as it was saved, and the generic way",
}

run_ray_in_process()
hide("flash_attn", "vllm", "sglang")
os.environ["VERL_ENGINE_DEVICE"] = "cuda"  # The key that its FSDP engine is registered under
os.environ["TORCHDYNAMO_DISABLE"] = "1"

from verl.plugin.platform import platform_cuda, platform_manager  # noqa: E402


class CpuModule(SimpleNamespace):
    """torch.cpu, which answers 0 where torch.cuda would tell of its memory."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        answers = {"current_device": "cpu", "get_device_name": "CPU", "mem_get_info": (0, 0)}
        if name in answers:
            return lambda *_: answers[name]
        return getattr(torch if name.endswith("_rng_state") else torch.cpu, name, lambda *_, **__: 0)


class Cpu(platform_cuda.PlatformCUDA):
    device_name, device_module = "cpu", CpuModule()

    def current_device(self) -> str:
        return "cpu"

    def communication_backend_name(self) -> str:
        return "gloo"

    def nvtx_range(self, _: str) -> Any:
        return nullcontext()

    def synchronize(self, *_: Any) -> None:
        """There is no stream to wait for."""


platform_manager.set_platform(Cpu())

import transfer_queue  # noqa: E402
from tensordict import NonTensorData, NonTensorStack, TensorDict  # noqa: E402
from verl.experimental.agent_loop import agent_loop  # noqa: E402
from verl.trainer.ppo.v1 import trainer_base  # noqa: E402
from verl.utils import tensordict_utils  # noqa: E402
from verl.workers import engine_workers  # noqa: E402
from verl.workers.engine.fsdp import transformer_impl  # noqa: E402

BEFORE_A_ROLLOUT, AFTER_A_ROLLOUT = "prepare_step", "_submit_batch_to_rollout"


class Queue:
    """TransferQueue's key-value interface. Like it, this gives a column of sequences as a jagged tensor."""

    def __init__(self) -> None:
        self.tags: dict[str, dict[str, Any]] = defaultdict(dict)
        self.rows: dict[str, dict[str, Any]] = defaultdict(dict)

    def kv_batch_put(self, keys: list[str], partition_id: str, fields: Any = None, tags: Any = None) -> Any:
        for name, column in fields.items() if fields is not None else ():
            cells = column.unbind(0) if isinstance(column, torch.Tensor) else column.tolist()
            for key, cell in zip(keys, cells, strict=True):
                self.rows[key][name] = cell
        for key, tag in zip(keys, tags or [{}] * len(keys), strict=True):
            self.tags[partition_id].setdefault(key, {}).update(tag)
        return transfer_queue.KVBatchMeta(keys, [self.tags[partition_id][key] for key in keys], partition_id)

    def kv_batch_get(self, keys: list[str], partition_id: str, select_fields: Any = None) -> TensorDict:
        rows = [self.rows[key] for key in keys]
        names = [name for name in select_fields or rows[0] if name in rows[0]]
        return TensorDict({name: stacked([row[name] for row in rows]) for name in names}, len(keys))

    def kv_list(self, partition_id: str | None = None) -> dict[str, Any]:
        return {name: tags for name, tags in self.tags.items() if partition_id in (None, name)}

    def kv_clear(self, keys: list[str], partition_id: str) -> None:
        for key in keys:
            self.tags[partition_id].pop(key, None)
            self.rows.pop(key, None)

    async def async_kv_put(self, key: str, partition_id: str, tag: Any) -> None:
        self.kv_batch_put([key], partition_id, tags=[tag])

    async def async_kv_batch_put(self, **arguments: Any) -> None:
        self.kv_batch_put(**arguments)

    def init(self, *_: Any) -> None:
        """There is no server to start."""

    close = init


def stacked(cells: list[Any]) -> Any:
    if not isinstance(cells[0], torch.Tensor):
        return NonTensorStack(*map(NonTensorData, cells))
    return torch.nested.as_nested_tensor(cells, layout=torch.jagged) if cells[0].ndim else torch.stack(cells)


class Ranks:
    """A worker of each role on every rank. Rank 0 also runs the controller, and the others do as it says."""

    def __init__(self) -> None:
        self.workers: dict[str, Any] = {}

    def call(self, role: str, method: str, shares: list[Any], options: dict[str, Any]) -> list[Any]:
        """`shares` has each rank's positional arguments."""
        if dist.get_world_size() == 1:
            return [self.carry_out(role, method, shares, options)]
        dist.broadcast_object_list([(role, method, shares, options)])
        return self.on_every_rank(role, method, shares, options)

    def serve(self) -> None:
        while True:
            dist.broadcast_object_list(orders := [None])
            if orders[0] is None:
                return
            self.on_every_rank(*orders[0])

    def dismiss(self) -> None:
        dist.broadcast_object_list([None])

    def on_every_rank(self, *order: Any) -> list[Any]:
        dist.all_gather_object(results := [None] * dist.get_world_size(), self.carry_out(*order))
        return results

    def carry_out(self, role: str, method: str, shares: list[Any], options: dict[str, Any]) -> Any:
        if method == "__init__":
            self.workers[role] = shares[0](**options)
            return None
        return getattr(self.workers[role], method)(*shares[dist.get_rank()], **options)


class WorkerGroup:
    """As verl's own, it gives each rank an equal run of a batch's rows, and puts what they return in the queue."""

    def __init__(self, ranks: Ranks, queue: Queue, role: str, worker_class: type, options: dict[str, Any]) -> None:
        self.call, self.queue, self.size = partial(ranks.call, role), queue, dist.get_world_size()
        self._dispatch_info = {"actor": list(range(self.size))}
        self.call("__init__", [worker_class], options)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            if args and isinstance(args[0], transfer_queue.KVBatchMeta):
                return self.call_on_batch(method, args[0])
            return self.call(method, [args] * self.size, options)

        return call

    def call_on_batch(self, method: str, batch: Any) -> Any:
        share = len(batch.keys) // self.size
        keys = [batch.keys[rank * share :][:share] for rank in range(self.size)]
        parts = [self.queue.kv_batch_get(each, batch.partition_id) for each in keys]
        for part in parts:
            for name, value in batch.extra_info.items():
                tensordict_utils.assign_non_tensor_data(part, name, value)
        outputs = self.call(method, [(part,) for part in parts], {})
        if not outputs[0].batch_size:  # Only metrics
            return outputs[0]
        for each, output in zip(keys, outputs, strict=True):
            self.queue.kv_batch_put(each, batch.partition_id, output.exclude("metrics"))
        return batch


def apply(stack: ExitStack, llm_client: object) -> Ranks:
    def replace(owner: object, name: str, value: object) -> None:
        stack.enter_context(patch.object(owner, name, value, create=True))

    def worker_groups(ray_cls_with_init: dict[str, Any], **_: Any) -> Any:
        groups = {role: WorkerGroup(ranks, queue, role, *each) for role, each in ray_cls_with_init.items()}
        return SimpleNamespace(spawn=lambda **_: groups)

    def token_builder(method: Hook, tokenizer: Any, /, **options: Any) -> Any:
        """Qwen's, which joins the turns of an episode, needs Qwen's own special tokens."""
        return method(tokenizer, **options | {"hf_model_type": None})

    def in_fp32(method: Hook, /, logits: torch.Tensor, **options: Any) -> Any:
        return method(logits=logits.float(), **options)

    join_process_group()
    around(stack, transformer_impl, "logprobs_from_logits", in_fp32)
    around(stack, agent_loop, "create_continuous_token_builder", token_builder)
    one_process = {"WORLD_SIZE": "1", "RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    stack.enter_context(patch.dict(os.environ, one_process | dict(os.environ)))
    ranks, queue, servers, pools = Ranks(), Queue(), MagicMock(), MagicMock()
    for name in (name for name in vars(Queue) if not name.startswith("_")):
        replace(transfer_queue, name, getattr(queue, name))
    servers.create_empty().get_client.return_value = llm_client
    pools().resource_pool_dict = {"global_pool": pools().get_resource_pool()}
    pools().get_n_gpus.return_value = dist.get_world_size()
    replace(trainer_base, "LLMServerManager", servers)
    replace(trainer_base, "CheckpointEngineManager", MagicMock())
    replace(trainer_base, "ResourcePoolManager", pools)
    replace(trainer_base, "RayClassWithInitArgs", lambda cls, **options: (cls.__ray_actor_class__, options))
    replace(trainer_base, "create_colocated_worker_cls", lambda class_dict: class_dict)
    replace(trainer_base, "RayWorkerGroup", worker_groups)
    replace(trainer_base.PPOTrainer, "_enable_hybrid_replicas", False)
    replace(engine_workers, "set_numa_affinity", lambda: None)
    replace(engine_workers, "aggressive_empty_cache", lambda **_: None)
    offload_policy = transformer_impl.CPUOffloadPolicy
    replace(transformer_impl, "CPUOffloadPolicy", lambda **_: offload_policy(pin_memory=False))
    return ranks
