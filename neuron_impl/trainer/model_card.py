"""The model card: what was trained, how, and with what result."""

import html
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from grpo_runtime.monitor.run_log import PLOT
from grpo_runtime.monitor.summary import before_and_after

from ..options import NeuronOptions

PAPERS = {"grpo": "2402.03300", "rloo": "2402.14740"}
OPTIONS = (
    *("loss_type", "beta", "num_generations", "generation_batch_size", "max_completion_length", "temperature"),
    *("optim", "learning_rate", "seed"),
)
PACKAGES = ("grpo-conformance", "transformers", "peft", "torch")


def as_text(value: object) -> str:
    """Nothing in it is taken for Markdown or HTML."""
    text = " ".join(str(getattr(value, "value", value)).split())
    return re.sub(r"([\\`*_\[\]|!$~])", r"\\\1", html.escape(text, quote=False))


def write_card(
    folder: Path,
    trainer: Any,
    repo_id: str,
    model_name: str | None = None,
    dataset_name: str | None = None,
    tags: str | list[str] | None = None,
) -> None:
    config: NeuronOptions = trainer.args
    source, is_adapter = trainer.model.config.name_or_path, hasattr(trainer.model, "peft_config")
    base = source if source and not Path(source).is_dir() else None  # A local path says nothing to others.
    name, method = model_name or repo_id.rpartition("/")[2], config.algorithm
    data = ModelCardData(
        base_model=base,
        datasets=dataset_name if dataset_name and not Path(dataset_name).exists() else None,
        library_name="peft" if is_adapter else "transformers",
        model_name=name,
        pipeline_tag="text-generation",
        tags=list(
            dict.fromkeys(["generated_from_trainer", method, *([tags] if isinstance(tags, str) else tags or [])])
        ),
    )
    origin = f"{'An adapter for' if is_adapter else 'A fine-tuned'} {as_text(base or 'language model')}"
    on_data = f" on {as_text(data.datasets)}" if data.datasets else ""
    paper = f"[{method.upper()}](https://huggingface.co/papers/{PAPERS[method]})"
    options = {option: getattr(config, option) for option in OPTIONS if hasattr(config, option)}
    steps = trainer.checkpoints.restored_step or trainer.state.global_step
    results = before_and_after(trainer.state.log_history, steps)
    lines = [
        f"# {as_text(name)}\n",
        f"{origin}, trained{on_data} for {steps} steps with {paper}.\n",
        f"    from transformers import pipeline\n\n    generator = pipeline('text-generation', model={repo_id!r})\n",
        *(["## Results\n", "| | Before | After |\n| --- | --- | --- |"] if results else []),
        *(f"| {each.title} | {each.before:.3g} | {each.after:.3g} |" for each in results),
        *([f"\n![The curves of the run]({PLOT})"] if (folder / PLOT).exists() else []),
        "\n## Training\n\n| Option | Value |\n| --- | --- |",
        f"| Rewards | {as_text(', '.join(trainer.rewards.names))} |",
        *(f"| `{option}` | {as_text(value)} |" for option, value in options.items()),
        f"\nTrained with {', '.join(f'{package} {version(package)}' for package in PACKAGES)}.\n",
    ]
    card = ModelCard("---\n{}\n---\n" + "\n".join(lines))
    card.data = data
    card.save(folder / "README.md")
