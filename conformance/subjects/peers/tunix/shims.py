"""All that is replaced in Tunix, and the private methods that are listened to. Import this before JAX."""

import os
from contextlib import ExitStack
from importlib import import_module
from itertools import dropwhile
from typing import Any

from ....api.script import up_to_stop
from ....api.settings import Settings
from ....fixtures.folders import new_folder
from ....private.hooks import Hook, after, around

REPLACED = {
    "the TPU": "one CPU device",
    "its sampler's loss of the stop token": "a completion that keeps it, except in defaults/",
    "its sampler's masking of a sampled pad token": "attention that reads it",
}

# For tiny models, compiling takes far longer than running.
QUICK_CODE = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
os.environ.update(JAX_PLATFORMS="cpu", XLA_FLAGS=f"{QUICK_CODE} {os.environ.get('XLA_FLAGS', '')}".strip())
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.path.join(Settings.current().scratch or new_folder(), "jax"))  # noqa: PTH118
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

import jax.numpy as jnp  # noqa: E402
import numpy  # noqa: E402

PREPARE_MICRO_BATCH, LOG_STEP = "_prepare_inputs", "_write_train_metrics"


def key_mapping(family: str, config: Any) -> dict[str, Any]:
    """From a pattern of a checkpoint's names to Tunix's name, and to how its loader permutes and reshapes."""
    return import_module(f"tunix.models.{family}.params")._get_key_and_transform_mapping(config)


def force_tokens(rollout: Any, sampler: Any) -> None:
    """In place of its prefill and its decoding loop. It still tokenises, finds each stop, and decodes."""

    def decode(_: Any, state: Any) -> Any:
        start, buffer_BL = int(state.num_input_tokens), numpy.array(state.token_buffer)
        prompts = [list(dropwhile(lambda token: token == rollout.pad_id(), row[:start])) for row in buffer_BL.tolist()]
        buffer_BL[:, start:] = sampler(prompts)
        return state.replace(token_buffer=jnp.array(buffer_BL))

    rollout._sampler._compiled_prefill_fn = lambda _, state, *__, **___: state
    rollout._sampler._compiled_decode_fn = decode


def keep_stop_tokens(stack: ExitStack, rollout: Any) -> None:
    """Its sampler cuts them off, which would hide every other fault."""
    drawn: list[list[int]] = []

    def note(state: Any, *_: Any) -> None:
        drawn[:] = numpy.array(state.token_buffer)[:, int(state.num_input_tokens) :].tolist()

    def put_back(output: Any, *_: Any, **__: Any) -> None:
        for row, raw in enumerate(drawn):
            if output.tokens[row].tolist() == (tokens := up_to_stop(raw, rollout._sampler.eos_ids.tolist()))[:-1]:
                output.tokens[row] = numpy.array(tokens)

    after(stack, rollout._sampler, "_compiled_decode_fn", note)
    after(stack, rollout, "generate", put_back)


def read_sampled_pads(stack: ExitStack) -> None:
    """Its sampler hides every pad token from attention. A tiny model draws one often, which would hide other faults."""

    def masks(method: Hook, step: Any, length: int, is_pad_BL: Any) -> Any:
        return method(step, length, jnp.cumsum(~is_pad_BL, axis=1) == 0)

    around(stack, import_module("tunix.generate.utils"), "compute_attention_masks", masks)


def mean_loss(trainer: Any) -> float:
    """Of the step that `LOG_STEP` has just put by. It logs one step late."""
    return float(trainer._prev_buffered_train_metrics.loss)
