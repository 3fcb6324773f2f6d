"""Tunix's GRPOLearner, jitted on JAX's CPU: its model, sampler, reward manager and training loop."""

from . import shims  # isort: skip

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import cycle
from typing import Any

import jax
import numpy
import optax
from tunix.rl import rl_cluster
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rollout.base_rollout import RolloutConfig

from scenarios.kinds import Run

from ....api.job import Job, TrainedSample
from ....fixtures.runs import pristine_model
from ....private.hooks import after, before
from ...configs import config_class_of
from ..base import Finished, Peer, own_options, rewards_of
from .models import FAMILIES, load_model, weights_of

AVERAGES = {
    **dict.fromkeys(("bnpo", "dapo"), "token-mean"),
    **{"grpo": "sequence-mean-token-mean", "dr_grpo": "sequence-mean-token-scale", "luspo": "seq-mean-token-sum"},
}
TAKES = (
    *("num_generations", "per_device_train_batch_size", "gradient_accumulation_steps", "num_iterations", "max_steps"),
    *("max_completion_length", "temperature", "top_k", "top_p", "loss_type", "importance_sampling_level", "beta"),
    *("scale_rewards", "epsilon", "epsilon_high", "delta", "learning_rate"),
)


class Subject(Peer):
    family, replaced, stock_classes = "tunix", shims.REPLACED, (GRPOLearner,)
    declared = {
        **{"std_epsilon": 1e-6, "micro_batches": "observed", "unscored_as_zero": True},
        "takes": TAKES,
        "fixed": {"optim": "sgd"},  # The optimizer is the user's own chain of optax, so there is nothing to check.
        "options": {"loss_type": "grpo"},
        "model_config": {"rope_theta": 1_000_000.0},  # Its Llama has no other, which logprobs/rope-base shows.
        "defaults": {"beta": 0.04, "kl_estimator": "k1", "temperature": 0.9},
    }

    def declines(self, run: Run) -> str:
        options, config = run.options, dict(run.model.options)
        reasons = {
            f"Tunix has no loss like {options.get('loss_type')!r}.": options.get("loss_type") not in AVERAGES,
            "Its GRPO has no scale_rewards='batch'.": options.get("scale_rewards") == "batch",
            "Its micro-batches hold whole groups.": options["per_device_train_batch_size"] % options["num_generations"],
            "The suite loads only its Llama, Qwen2 and Qwen3, which have no window or dropout.": run.model.family
            not in FAMILIES
            or config.keys() & {"sliding_window", "attention_dropout"},
            "Its stop tokens are those that a script lists.": not set(run.recording.stops) <= set(run.model.stop_ids),
            "The suite gives it no adapter.": run.model.lora or run.model.adapter or run.model.wrappers,
        }
        return next((reason for reason, holds in reasons.items() if holds), "")

    def run(self, job: Job, stack: ExitStack) -> None:
        mesh = jax.sharding.Mesh(numpy.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
        original, tokenizer = pristine_model(job), job.load_tokenizer()
        config = self.algorithm_config(job)
        cluster = rl_cluster.RLCluster(
            actor=load_model(job.model_path, original.config, mesh),
            reference=load_model(job.model_path, original.config, mesh) if config.beta else None,
            tokenizer=tokenizer,
            cluster_config=cluster_config(job, mesh, original.generation_config.eos_token_id),
        )
        if job.sampler:
            shims.force_tokens(cluster.rollout, job.sampler)
        else:
            shims.read_sampled_pads(stack)
        if job.sampler or not job.at_defaults:
            shims.keep_stop_tokens(stack, cluster.rollout)
        reporter = Reporter(job, stack, cluster)
        learner = self.trainer_class(cluster, config, [reporter.in_its_form(each) for each in job.reward_funcs])
        stack.callback(learner.executor.shutdown)
        with mesh:
            learner.train(batches_of(job, tokenizer))

    def algorithm_config(self, job: Job) -> Any:
        options = job.options
        same: list[str] = ["num_generations", "num_iterations", "beta"]
        given = {name: options[name] for name in same if name in options}
        if "loss_type" in options:
            given["loss_agg_mode"] = AVERAGES[options["loss_type"]]
        if options.get("scale_rewards") == "none":
            given["advantage_estimator"] = "drgrpo"
        if options.get("importance_sampling_level") == "sequence":
            given["loss_algo"] = "gspo-token"
        if not job.at_defaults:
            given |= {"kl_loss_mode": "low_var_kl", "epsilon": options["epsilon"]}
        config = config_class_of(self.trainer_class, GRPOConfig)(**given | own_options(job, TAKES))
        # Its loss reads these from any config that has them, as those of DAPO and of the agentic learner do.
        extra = {"epsilon_high": options.get("epsilon_high"), "epsilon_c": options.get("delta")}
        vars(config).update({name: value for name, value in extra.items() if value})
        return config


def prompts_per_step(job: Job) -> tuple[int, int]:
    """In a micro-batch, and in all."""
    size = job.options["per_device_train_batch_size"] // job.options["num_generations"]
    return size, size * job.options.get("gradient_accumulation_steps", 1)


def texts_of(job: Job, tokenizer: Any) -> list[str]:
    """Tunix takes text, so a script applies the chat template itself."""
    return [
        prompt
        if isinstance(prompt := row["prompt"], str)
        else tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
        for row in job.rows
    ]


def batches_of(job: Job, tokenizer: Any) -> Iterator[dict[str, Any]]:
    texts, (_, size) = texts_of(job, tokenizer), prompts_per_step(job)
    for start in cycle(range(0, len(texts) - size + 1, size)):
        keys = [row["key"] for row in job.rows[start : start + size]]
        yield {"prompts": numpy.array(texts[start : start + size]), "key": numpy.array(keys)}


def cluster_config(job: Job, mesh: Any, stop_ids: list[int]) -> Any:
    options, (micro_batch, mini_batch), tokenizer = job.options, prompts_per_step(job), job.load_tokenizer()
    width = max(32, *(len(tokenizer.encode(text)) + 1 for text in texts_of(job, tokenizer)))
    sampling = {name: options[name] for name in ("temperature", "top_k", "top_p") if options.get(name)}
    return rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys((rl_cluster.Role.ACTOR, rl_cluster.Role.REFERENCE, rl_cluster.Role.ROLLOUT), mesh),
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=optax.inject_hyperparams(optax.sgd)(options["learning_rate"]),
            eval_every_n_steps=options["max_steps"] + 1,
            max_steps=options["max_steps"],
            mini_batch_size=mini_batch,
            train_micro_batch_size=micro_batch,
        ),
        rollout_config=RolloutConfig(
            max_tokens_to_generate=options["max_completion_length"],
            max_prompt_length=width,
            kv_cache_size=width + options["max_completion_length"],
            eos_tokens=stop_ids,
            **sampling,
        ),
    )


class Reporter:
    def __init__(self, job: Job, stack: ExitStack, cluster: Any) -> None:
        self.job, self.trainer, self.samples = job, cluster.actor_trainer, list[TrainedSample]()
        after(stack, cluster, "generate", self.note_completions)
        before(stack, self.trainer, shims.PREPARE_MICRO_BATCH, self.note_samples)
        after(stack, self.trainer, shims.LOG_STEP, self.report)

    def note_completions(self, output: Any, *_: Any, **__: Any) -> None:
        self.completion_ids = [each.tolist() for each in output.tokens]

    def in_its_form(self, function: Any) -> Any:
        """Its rewards get only text."""

        def reward(completions: list[str], key: Any, **_: Any) -> list[float]:
            values = rewards_of(self.job, function, key, completions, self.completion_ids)
            return [numpy.nan if each is None else each for each in values]

        reward.__name__ = function.__name__
        return reward

    def note_samples(self, batch: Any) -> None:
        batch = jax.tree.map(numpy.array, batch)
        for row, advantage in enumerate(batch.advantages.tolist()):
            prompt, tokens = batch.prompt_ids[row][batch.prompt_mask[row]], batch.completion_ids[row]
            self.samples.append(TrainedSample(prompt.tolist(), tokens[batch.completion_mask[row]].tolist(), advantage))

    def report(self, *_: Any) -> None:
        weights, log = weights_of(self.trainer.model, pristine_model(self.job)), {"loss": shims.mean_loss(self.trainer)}
        self.job.report(weights, log, samples=self.samples)
        self.samples = []
        if len(self.job.steps) == self.job.options["max_steps"]:
            raise Finished
