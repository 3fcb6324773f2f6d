"""All that is replaced in OpenRLHF. Import this before OpenRLHF."""

import os
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from ....private.hooks import Hook, after, around
from ..base import join_process_group
from ..stand_ins import hide, run_ray_in_process, stand_in

REPLACED = {
    "vLLM and the weight sync": "recorded completions",
    "Ray": "calls in one process",
    "the GPU": "the CPU, with eager attention, no packing, and PyTorch's AdamW inside DeepSpeed",
    "bf16": "fp32, which its command line does not offer, except in the scenarios about bf16",
}

os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")
run_ray_in_process()

import deepspeed  # noqa: E402, F401
import transformers.modeling_utils  # noqa: E402, F401  It must not find the stand-in for flash_attn.

stand_in("vllm", __version__="1.0")
stand_in("flash_attn")

import openrlhf.trainer.ray  # noqa: E402
import openrlhf.utils.utils  # noqa: E402
from openrlhf.trainer.ray import launcher, ppo_actor  # noqa: E402
from openrlhf.utils.deepspeed import deepspeed as strategies  # noqa: E402

hide("flash_attn", "flash_attn.ops.triton.cross_entropy")


def apply(stack: ExitStack, engine: object, bf16: bool) -> None:
    def replace(owner: object, name: str, value: object) -> None:
        stack.enter_context(patch.object(owner, name, value))

    def nothing(*_: Any, **__: Any) -> None:
        pass

    def outside_the_group(method: Hook, /, *args: Any, **kwargs: Any) -> Any:
        """The process that loads the prompts is in no process group."""
        with patch.object(dist, "is_initialized", lambda: False):
            return method(*args, **kwargs)

    def with_torch_adam(config: dict[str, Any], *_: Any, **__: Any) -> None:
        config.get("optimizer", {}).get("params", {})["torch_adam"] = True

    def in_fp32(_: None, strategy: Any, *__: Any, **___: Any) -> None:
        strategy.param_dtype = strategy.args.ds.param_dtype = "fp32"

    join_process_group()
    stack.enter_context(patch.dict(os.environ))
    replace(openrlhf.trainer.ray, "create_vllm_engines", lambda *_, **__: [engine])
    replace(launcher.BaseDistributedActor, "_get_current_node_ip", staticmethod(lambda: "127.0.0.1"))
    replace(launcher.BaseDistributedActor, "_get_free_port", staticmethod(lambda: 0))
    replace(ppo_actor.ActorPPOTrainer, "_init_vllm_sync_group", nothing)
    replace(ppo_actor.ActorPPOTrainer, "broadcast_to_vllm", nothing)
    replace(torch.cuda, "set_device", nothing)
    replace(torch.cuda, "synchronize", nothing)
    replace(torch.cuda, "current_device", lambda: "cpu")
    replace(ppo_actor, "NaiveReplayBuffer", partial(on_the_cpu, ppo_actor.NaiveReplayBuffer))
    replace(
        import_module("deepspeed.comm.torch"), "build_shm_op", nothing
    )  # It would compile C++, which one process has no use for.
    around(stack, strategies, "init_device_mesh", lambda method, _, *args, **kwargs: method("cpu", *args, **kwargs))
    around(stack, strategies.DeepspeedStrategy, "setup_dataloader", outside_the_group)
    after(stack, strategies.DeepspeedStrategy, "get_ds_train_config", with_torch_adam)
    if not bf16:
        after(stack, strategies.DeepspeedStrategy, "__init__", in_fp32)
        replace(openrlhf.utils.utils, "convert_to_torch_dtype", lambda _: torch.float32)


def on_the_cpu(buffer_class: Any, *args: Any) -> Any:
    with patch.object(torch.cuda, "current_device", lambda: 0):
        buffer = buffer_class(*args)
    buffer.target_device = torch.device("cpu")
    return buffer


def link_moments(engine: Any) -> None:
    """DeepSpeed links its weights to their moments once, when only the first group of them has any."""
    engine.optimizer._hp_optimizer_states_linked = False
    engine.optimizer._lazy_init_hp_params_optimizer_state()
