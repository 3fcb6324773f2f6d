"""Tunix 0.1.7."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy
import optax
from flax import nnx
from tunix.models.llama3.model import Llama3, ModelConfig
from tunix.rl import common, rl_cluster
from tunix.rl.rollout.base_rollout import RolloutConfig

from .tiny import EOS, PAD, build_tokenizer

PROMPT, COMPLETION = jnp.array([[1, 7, 8, 9]]), jnp.array([[10, 11, 12, EOS]])


def llama(rope_theta: int = 500_000) -> Any:
    sizes = {"num_layers": 1, "vocab_size": 61, "embed_dim": 32, "hidden_dim": 64, "num_heads": 4, "head_dim": 8}
    return Llama3(ModelConfig(**sizes, num_kv_heads=2, rope_theta=rope_theta, norm_eps=1e-5), rngs=nnx.Rngs(0))


def log_probs(model: Any) -> Any:
    return common.compute_per_token_logps(*nnx.split(model), PROMPT, COMPLETION, PAD, EOS)


def cluster() -> Any:
    mesh = jax.sharding.Mesh(numpy.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
    config = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
        training_config=rl_cluster.RLTrainingConfig(actor_optimizer=optax.sgd(0.1), eval_every_n_steps=1),
        rollout_config=RolloutConfig(max_tokens_to_generate=32, max_prompt_length=8, kv_cache_size=64),
    )
    return rl_cluster.RLCluster(actor=llama(), reference=llama(), tokenizer=build_tokenizer(), cluster_config=config)


def fault_rope_base() -> None:
    assert (log_probs(llama(10)) == log_probs(llama(500_000))).all()


def fault_old_log_probs() -> None:
    """The two models are equal, and the reference's log-probs have the temperature."""
    old = (built := cluster()).get_old_per_token_logps(PROMPT, COMPLETION)
    assert abs(old - built.get_ref_per_token_logps(PROMPT, COMPLETION, PAD, EOS)).max() > 1e-3


def fault_pad_tokens() -> None:
    *_, is_read = common.process_ids(PROMPT, COMPLETION, pad_id=EOS, eos_id=EOS)
    assert not is_read[0, -1]


def fault_stop_token() -> None:
    completions = cluster().generate(["w7 w8"] * 64).tokens
    assert any(len(each) < 32 for each in completions) and not any(EOS in each for each in completions)


def fault_same_seed() -> None:
    built = cluster()
    assert built.generate(["w7 w8"] * 4).text == built.generate(["w7 w8"] * 4).text
