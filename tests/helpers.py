import pytest
import torch

import reference
from conformance.fixtures.models import build_model, build_tokenizer
from grpo_cli.inputs.dataset import load_prompts
from neuron_impl import NeuronGRPOConfig, NeuronGRPOTrainer
from scenarios.kinds import Model

ROWS = [{"prompt": " ".join(f"w{10 + index + n}" for n in range(3 + index)), "answer": index} for index in range(6)]
SMALL = {
    "num_generations": 4,
    "per_device_train_batch_size": 8,
    "max_completion_length": 6,
    "max_steps": 2,
    "learning_rate": 0.01,
}


def evidence(*values):
    """A case that CI leaves to `nox -s evidence`, as another case of the same test stands for it."""
    return pytest.param(*values, marks=pytest.mark.evidence)


def varied(completion_ids, **_):
    return [sum(ids) % 7 for ids in completion_ids]


def neuron_trainer(options=None, reward=varied, rows=ROWS, model=None, cls=NeuronGRPOTrainer, **arguments):
    quiet = {"backend": "eager", "use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
    config = NeuronGRPOConfig(**SMALL | quiet | (options or {}))
    arguments = {"processing_class": build_tokenizer()} | arguments
    return cls(model or build_model(Model()), reward, config, rows, **arguments)


def reference_trainer(options=None, reward=varied, rows=ROWS, model=None, **arguments):
    config = reference.GRPOConfig(**SMALL | {"use_cpu": True, "save_strategy": "no"} | (options or {}))
    model = model or build_model(Model())
    return reference.GRPOTrainer(model, reward, config, rows, **{"processing_class": build_tokenizer()} | arguments)


def weights_of(model):
    return torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()])


def load_rows(source, prompt_column, chat):
    return list(load_prompts(source, prompt_column, chat, None, "train").values())
