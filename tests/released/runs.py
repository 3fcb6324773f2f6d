"""The runs that were stored with a release. Only released names are used, so this file also runs on that release."""

from peft import LoraConfig

import neuron_impl
import reference
from conformance.models import build_tokenizer, saved_model
from scenarios.kinds import Model

ROWS = [{"prompt": " ".join(f"w{10 + index + n}" for n in range(3 + index))} for index in range(6)]
SAVED_STEP = 3  # In the middle of a rollout's second pass
OPTIONS = {
    **{"num_generations": 4, "per_device_train_batch_size": 4, "steps_per_generation": 2, "num_iterations": 2},
    **{"max_steps": 7, "max_completion_length": 6, "learning_rate": 0.01, "adam_epsilon": 1e-3, "top_p": 0.9},
    **{"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 2, "use_cpu": True, "save_steps": SAVED_STEP},
}
GRPO = {"use_adaptive_entropy": True, "entropy_target": 9.0}
STATIC = {"backend": "eager", "disable_tqdm": True, "logging_steps": 1}
TRAINERS = {
    "reference": (reference, "GRPO", GRPO),
    "reference-rloo": (reference, "RLOO", {}),
    "neuron": (neuron_impl, "NeuronGRPO", GRPO | STATIC),
    "neuron-rloo": (neuron_impl, "NeuronRLOO", STATIC),
}


def build(name, output_dir):
    """The trainer, and a list that fills with the tokens of each rollout."""
    package, prefix, options = TRAINERS[name]
    rollouts = []

    def reward(completion_ids, **_):
        rollouts.append(completion_ids)
        return [sum(ids) % 7 for ids in completion_ids]

    config = getattr(package, f"{prefix}Config")(output_dir=str(output_dir), **OPTIONS, **options)
    lora = LoraConfig(r=2, task_type="CAUSAL_LM", target_modules=["q_proj", "down_proj"])
    trainer = getattr(package, f"{prefix}Trainer")(
        saved_model(Model())[0], reward, config, ROWS, processing_class=build_tokenizer(), peft_config=lora
    )
    return trainer, rollouts


def outcome(trainer, rollouts):
    trained = [weight.detach().flatten().tolist() for weight in trainer.model.parameters() if weight.requires_grad]
    log = [entry for entry in trainer.state.log_history if "loss" in entry]
    return {
        "rollouts": rollouts,
        "log": [{name: value for name, value in entry.items() if name != "step_time"} for entry in log],
        "weights": [round(value, 7) for values in trained for value in values],
    }
