"""The trainer as a script sees it: TRL's constructor and methods. It builds the parts, and delegates to them."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from transformers import DefaultFlowCallback, PrinterCallback, TrainerCallback, TrainerControl, TrainerState
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_utils import TrainOutput

from grpo_runtime.checkpoint.folders import find_checkpoint
from grpo_runtime.checkpoint.format import identity_of
from grpo_runtime.episodes.environments import environments_of
from grpo_runtime.rewards.functions import RewardFunc, RewardFunctions
from grpo_runtime.vllm.protocol import Completion

from ..backends import extracts_graphs_only
from ..config import NeuronGRPOConfig, NeuronRLOOConfig, as_options
from ..model.saving import disable_saving, save_through_host, save_with_tokenizer
from ..parallel import open_placement
from ..param_names import unwrapped_name, unwrapped_names
from ..rollout.prompts import PromptEncoder
from ..rollout.turn_sampler import TurnSampler
from ..training.rollout_source import RolloutSource
from ..training.step import Update
from ..types import Sampler
from . import build
from .arguments import check_config, check_config_class, refuse_arguments, refuse_trl_hooks
from .callbacks import Callbacks, CompileNotices, RewardProgress
from .checkpoint import load_run, save_run
from .completions_table import log_table
from .evaluation import EvalSets, eval_batch_shape
from .fitting import fit, half_type_of
from .generators import GeneratorFactory, stop_ids_for
from .hub import HubUploads
from .loop import TrainingLoop
from .model_card import write_card
from .precompile import STREAM_ROWS, Precompiler
from .process_settings import apply_to_process
from .runner import Runner
from .survey import survey
from .trl_compat import AcceleratorStandIn, OptionAlias, output_file, print_metrics, write_metrics
from .warmup import Warmup


class NeuronGRPOTrainer:
    """Takes the arguments of `trl.GRPOTrainer`, and a `sampler` to use in place of sampling on the device."""

    config_base: type[NeuronGRPOConfig | NeuronRLOOConfig] = NeuronGRPOConfig
    turns: TurnSampler | None = None  # While a rollout_func runs

    def __init__(
        self,
        model: Any,
        reward_funcs: RewardFunc | list[RewardFunc] | None = None,
        args: NeuronGRPOConfig | NeuronRLOOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Any = None,
        rollout_func: Callable[[list[Any], Any], dict[str, Any]] | None = None,
        environment_factory: Any = None,
        *,
        sampler: Sampler | None = None,
    ) -> None:
        # Whatever can be refused without the model
        refuse_arguments(optimizers=optimizers)
        self.args = config = as_options(self.config_base() if args is None else args)
        check_config_class(config, self.config_base)
        check_config(config, eval_dataset, sampler, rollout_func)
        refuse_trl_hooks(type(self))
        self.environment_pool = environments = environments_of(tools, environment_factory, config, rollout_func)
        if environments:
            train_dataset = environments.training_set(
                train_dataset, config.generation_batch_size // config.num_generations
            )
            eval_dataset = environments.with_prompts(eval_dataset)
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self.rollout_func, self.sampler = rollout_func, sampler
        added = environments.reward_funcs() if environments else []
        self.rewards = RewardFunctions(reward_funcs, config, reward_processing_classes, added)
        order = build.build_order(train_dataset, config)

        self.topology = build.build_topology(config)
        self.ranks, self.backend = build.open_devices(config, self.topology)
        ranks, precompiling = self.ranks, extracts_graphs_only()
        with ranks.together("the trainer's constructor"):
            # The model and the prompts, on the host
            apply_to_process(config, self.backend.device)
            host = build.load_on_host(model, peft_config, processing_class, quantization_config, config, self.topology)
            self.model, self.processing_class = host.model, host.tokenizer
            unwrapped_names(self.model, self.own_name)  # An error now, and not when the run is to be saved
            half = half_type_of(config, self.backend)
            self.facts, self.backend = facts, _ = fit(host, half, self.backend, ranks, config)
            encoder = PromptEncoder(host.tokenizer, config, facts, environments)
            data = survey(train_dataset, "train_dataset", encoder, STREAM_ROWS if precompiling else 1)
            prompt_lengths = data.prompt_lengths
            self.eval_sets = EvalSets(encoder)
            if eval_dataset is not None:
                self.eval_sets(eval_dataset, "eval")
            identity = identity_of(self.model, data.checksum)

            # The policy, on its devices
            self.placement = placement = open_placement(ranks, self.backend, self.own_name)
            if isinstance(model, torch.nn.Module):  # One that the trainer has loaded is seeded, and need not be read.
                placement.broadcast_from_rank_zero(self.model)
            policy, reference_weights = build.place_policy(self.model, host.casts, facts, half, placement, config)
            if precompiling:
                disable_saving(self.model)
            else:
                save_through_host(self.model, placement, self.own_name)
            build.check_policy(policy, config)
            self.updater = updater = build.build_updater(policy, facts, config, self.backend.hardware == "CPU")

            # Where rollouts come from
            self.server = None
            if config.use_vllm:
                stop_ids = stop_ids_for(data, self.model, encoder)
                self.server = build.build_server(updater, ranks, host.tokenizer, stop_ids)
            delegate = self.call_rollout_func if rollout_func else None
            self.generator_for = GeneratorFactory(
                config, policy, facts, encoder, self.rewards, sampler, delegate, self.server
            )
            self.generator = self.generator_for(data, order.size, config.num_generations)

            # The state of the run, and what drives it
            epoch_steps = build.steps_per_epoch(order, config)
            progress = build.planned_progress(epoch_steps, config)
            progress.is_world_process_zero = self.is_world_process_zero()
            progress.is_local_process_zero = self.is_local_process_zero()
            self.run = run = build.build_run(progress, policy, reference_weights, config)
            run.identity, run.server = identity, self.server
            self.optimizer = run.optimizer
            self.checkpoints = build.build_checkpoints(progress, self.write_checkpoint_files, ranks, config)
            self.callback_handler = self.build_callback_handler(callbacks or [], reports=not precompiling)
            self.events = Callbacks(self.callback_handler, config, progress, ranks)
            rollouts = RolloutSource(config, order, self.generator, run)
            self.loop = TrainingLoop(
                config, self, run, rollouts, updater, self.events, self.checkpoints, ranks, epoch_steps, prompt_lengths
            )
            self.runner: Runner = self.loop
            if precompiling:
                warmup = Warmup.of(self.generator, updater, run)
                self.runner = Precompiler(self, warmup, prompt_lengths, self.checkpoints, ranks)
            self.events.notify("on_init_end")

    def build_callback_handler(self, callbacks: list[Any], reports: bool) -> CallbackHandler:
        config = self.args
        self.backend.on_compile = notices = CompileNotices(self.ranks.is_rank_zero and not config.disable_tqdm)
        reporters = get_reporting_integration_callbacks(config.report_to) if reports else []
        printer = PrinterCallback if config.disable_tqdm else RewardProgress(lambda: self.loop.latest_metrics())
        self.hub = HubUploads(config, lambda folder: write_card(folder, self, self.hub_model_id))
        uploads = [self.hub] if config.push_to_hub and reports and self.ranks.is_rank_zero else []
        return CallbackHandler(
            [DefaultFlowCallback, notices, *reporters, *uploads, *callbacks, printer],
            *(self.model, self.processing_class, self.optimizer, self.lr_scheduler),
        )

    # Training and evaluation

    def train(self, resume_from_checkpoint: str | bool | None = None) -> TrainOutput:
        """Train up to the planned last step. After an early stop or an error, a second call goes on from there."""
        return self.runner.train(resume_from_checkpoint)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Sample and score every prompt of a dataset, or of each dataset in a dict. Changes nothing in the run."""
        with self.ranks.together("evaluate"), self.runner.serving():
            refuse_arguments(ignore_keys=ignore_keys)
            metrics: dict[str, float] = {}
            given = self.eval_dataset if eval_dataset is None else eval_dataset
            given = self.environment_pool.with_prompts(given) if self.environment_pool else given
            for prefix, eval_set in self.eval_sets(given, metric_key_prefix).items():
                generator = self.generator_for(eval_set.survey, *eval_batch_shape(self.args))
                found = self.runner.evaluate(eval_set, generator)
                metrics |= {f"{prefix}_{name}": value for name, value in found.items()}
            self.log(metrics)
            self.events.notify("on_evaluate", metrics)
        return metrics

    def log(self, logs: dict[str, float]) -> None:
        logs = logs | {"epoch": self.state.epoch or 0}
        self.state.log_history.append(logs | {"step": self.state.global_step})
        scored, self.rewards.scored = self.rewards.scored, []
        self.checkpoints.run_log.add(self.state.log_history[-1], scored)
        self.events.notify("on_log", logs)
        if self.args.log_completions and self.ranks.is_rank_zero:
            log_table(scored, self.state.global_step, self.args)

    def call_rollout_func(self, prompts: list[Any], turns: TurnSampler) -> Any:
        assert self.rollout_func
        self.turns = turns
        try:
            return self.rollout_func(prompts, self)
        finally:
            self.turns = None

    def sample_turn(self, prompt_ids: list[list[int]], max_tokens: int | None = None) -> list[Completion]:
        """For a `rollout_func`: a completion of each list of tokens. From vLLM, each also has its `log_probs`."""
        if not self.turns:
            raise RuntimeError("sample_turn can be called only from inside a rollout_func.")
        return self.turns.for_rollout_func(prompt_ids, max_tokens)

    @property
    def state(self) -> TrainerState:
        return self.run.progress

    @property
    def last_update(self) -> Update | None:
        return self.loop.last_update

    # Saving and resuming

    def own_name(self, name: str) -> str | None:
        """The unwrapped name of a weight or a module, or None for a stale copy. Extend it for another wrapper."""
        return unwrapped_name(self.model, name)

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Save the model, or its adapter alone, with the tokenizer. If it is sharded, call this on every rank."""
        self.write_model(output_dir)
        if self.args.push_to_hub and not self.checkpoints.is_saving:
            if Path(output_dir or self.args.output_dir).resolve() != Path(self.args.output_dir).resolve():
                self.write_model(None)  # That folder is what is uploaded, as in transformers.
            self.on_rank_zero(lambda: self.hub.try_to(lambda: self.upload_model("Model save")))

    def write_model(self, output_dir: str | os.PathLike[str] | None) -> None:
        def save() -> None:
            with self.checkpoints.claim.saving_model(Path(output_dir or self.args.output_dir)) as folder:
                save_with_tokenizer(self.model, self.processing_class, folder, self.ranks)

        self.runner.write(save)

    def save_checkpoint(self) -> Path:
        with self.ranks.together("save_checkpoint"):
            return self.runner.save_checkpoint()

    def write_checkpoint_files(self, folder: Path) -> None:
        self.save_model(folder)
        self.ranks.on_rank_zero(lambda: self.state.save_to_json(folder / "trainer_state.json"))
        if not self.args.save_only_model:
            save_run(folder, self.run, self.updater, self.rewards)

    def load_checkpoint(self, folder: str | Path | bool) -> None:
        """True stands for the newest in `output_dir` that is undamaged."""
        with self.ranks.together("load_checkpoint"):
            found = find_checkpoint(folder, self.args.output_dir)
            load_run(found, self.run, self.updater, self.rewards)
            self.checkpoints.resumed_from(found)

    # The rest of TRL's trainer that scripts use

    beta, temperature = OptionAlias("beta"), OptionAlias("temperature")
    epsilon_low, epsilon_high = OptionAlias("epsilon"), OptionAlias("epsilon_high")
    top_k, top_p, min_p = OptionAlias("top_k"), OptionAlias("top_p"), OptionAlias("min_p")
    repetition_penalty, use_vllm = OptionAlias("repetition_penalty"), OptionAlias("use_vllm")
    num_generations, max_completion_length = OptionAlias("num_generations"), OptionAlias("max_completion_length")

    @property
    def chat_template_kwargs(self) -> dict[str, Any]:
        return self.args.chat_template_kwargs or {}

    @property
    def environments(self) -> list[Any] | None:
        """Those of the latest rollout, one for each episode."""
        return self.environment_pool.in_use if self.environment_pool else None

    @property
    def control(self) -> TrainerControl:
        return self.events.control

    @control.setter
    def control(self, control: TrainerControl) -> None:
        self.events.control = control

    @property
    def lr_scheduler(self) -> LRScheduler:
        return self.run.schedule

    @lr_scheduler.setter
    def lr_scheduler(self, schedule: LRScheduler) -> None:
        self.run.schedule = schedule

    @property
    def reward_funcs(self) -> list[RewardFunc]:
        return self.rewards.funcs

    @property
    def accelerator(self) -> AcceleratorStandIn:
        return AcceleratorStandIn(self.backend.device, self.ranks, self.args.local_process_index)

    def add_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> None:
        self.callback_handler.add_callback(callback)

    def pop_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> TrainerCallback | None:
        return self.callback_handler.pop_callback(callback)

    def remove_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> None:
        self.callback_handler.remove_callback(callback)

    def is_world_process_zero(self) -> bool:
        return self.ranks.is_rank_zero

    def is_local_process_zero(self) -> bool:
        return self.args.local_process_index == 0

    def log_metrics(self, split: str, metrics: dict[str, float]) -> None:
        if self.ranks.is_rank_zero:
            print_metrics(split, metrics)

    def save_metrics(self, split: str, metrics: dict[str, float], combined: bool = True) -> None:
        self.on_rank_zero(lambda: write_metrics(self.args.output_dir, split, metrics, combined))

    def save_state(self) -> None:
        self.on_rank_zero(lambda: self.state.save_to_json(output_file(self.args.output_dir, "trainer_state.json")))

    def end(self) -> None:
        """TRL's scripts finish with this. Trackers close when `train` ends, and the process group at exit."""

    def on_rank_zero(self, write: Callable[[], object]) -> None:
        if self.ranks.is_rank_zero:
            self.runner.write(write)

    # The Hub

    @property
    def hub_model_id(self) -> str:
        return self.hub.repo_id

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: str | list[str] | None = None
    ) -> None:
        folder = Path(self.args.output_dir)
        self.on_rank_zero(lambda: write_card(folder, self, self.hub_model_id, model_name, dataset_name, tags))

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        **card: Any,
    ) -> Any:
        """Save the model, and upload `output_dir` with a card. If it is sharded, call this on every rank."""
        self.write_model(None)
        results: list[Any] = [None]
        upload = partial(self.upload_model, commit_message or "End of training", token, revision, **card)
        self.on_rank_zero(lambda: results.append(upload() if blocking else self.hub.api.run_as_future(upload)))
        return results[-1]

    def upload_model(self, message: str, token: str | None = None, revision: str | None = None, **card: Any) -> Any:
        self.hub.finish()
        with suppress(Exception):  # For the card, which names the repository. The upload says what is wrong.
            self.hub.create_repo(token)
        self.create_model_card(**card)
        return self.hub.upload(Path(self.args.output_dir), message, token=token, revision=revision)


class NeuronRLOOTrainer(NeuronGRPOTrainer):
    """Takes the arguments of `trl.RLOOTrainer`, which are the first eleven of `trl.GRPOTrainer`."""

    config_base = NeuronRLOOConfig
