"""Building the trainer that grpo-train was asked for. Bad input is found before the model is loaded."""

import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .errors import BadInput
from .inputs.coercion import coerce_options
from .inputs.columns import match_reward_columns
from .inputs.context_length import check_context_length
from .inputs.dataset import load_prompts
from .inputs.locations import rows_located
from .inputs.reward_funcs import load_reward
from .inputs.run_options import RUN_OPTION_NAMES, RunOptions


def build_trainer(run: RunOptions, options: dict[str, Any]) -> Any:
    splits = run.splits()
    if sys.stderr.isatty():
        print("Loading the libraries, the data and the model...", file=sys.stderr)
    datasets = {
        kind: load_prompts(source, run.prompt_column, run.chat, run.data_config, split)
        for kind, (source, split) in splits.items()
    }
    config = build_config(run, options, evaluates="eval" in splits)
    rewards: list[Any] = [load_reward(name, config.max_completion_length) for name in run.rewards]
    for kind, (source, _) in splits.items():
        match_reward_columns(datasets[kind], rewards, source)
        check_context_length(datasets[kind], run.model, config)
    check_output_dir(Path(config.output_dir), config.resume_from_checkpoint)

    rows = {kind: list(dataset.values()) for kind, dataset in datasets.items()}
    with rows_located(datasets):
        trainer = new_trainer(run, rewards, config, rows)
    if config.resume_from_checkpoint:  # Now, so that a bad one is bad input and not a failed run
        trainer.load_checkpoint(config.resume_from_checkpoint)
    return trainer


def new_trainer(run: RunOptions, rewards: list[Any], config: Any, rows: dict[str, list[Any]]) -> Any:
    if run.impl == "reference":
        from reference import GRPOTrainer

        return GRPOTrainer(run.model, rewards, config, rows["train"], peft_config=run.lora_config())

    from neuron_impl import NeuronGRPOTrainer

    return NeuronGRPOTrainer(run.model, rewards, config, rows["train"], rows.get("eval"), peft_config=run.lora_config())


def build_config(run: RunOptions, options: dict[str, Any], evaluates: bool) -> Any:
    defaults: dict[str, Any] = {"save_logs": True}
    if run.impl == "reference":
        from reference import GRPOConfig

        if evaluates:
            raise BadInput("--eval_data and --eval_split are for --impl neuron. The reference does not evaluate.")
        return GRPOConfig(**defaults | coerce_options(options, GRPOConfig, RUN_OPTION_NAMES, "--impl reference"))

    from neuron_impl import NeuronGRPOConfig

    defaults |= {"logging_steps": 1}
    defaults |= {"report_to": "tensorboard"} if find_spec("tensorboard") else {}
    defaults |= {"eval_strategy": "steps", "eval_steps": 0.1} if evaluates else {}
    config = NeuronGRPOConfig(**defaults | neuron_options(options))
    if not evaluates and (config.eval_strategy != "no" or config.eval_on_start):
        raise BadInput("There is nothing to evaluate on. Give --eval_data, or --eval_split for a dataset.")
    return config


def neuron_options(options: dict[str, Any]) -> dict[str, Any]:
    from neuron_impl import NeuronGRPOConfig

    return coerce_options(options, NeuronGRPOConfig, RUN_OPTION_NAMES, "--impl neuron")


def check_output_dir(folder: Path, resume_from_checkpoint: str | bool | None) -> None:
    from grpo_runtime.checkpoint.folders import check_unused

    check_unused(folder, resume_from_checkpoint)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise BadInput(f"Nothing can be saved in {folder} ({error.strerror}). Give another --output_dir.") from error
