import inspect
from dataclasses import dataclass, fields, replace

import pytest
import trl
from helpers import ROWS, neuron_trainer, varied

import reference
from neuron_impl import NeuronGRPOConfig, NeuronGRPOTrainer, NeuronRLOOConfig, NeuronRLOOTrainer, trl_options


def test_defaults_are_those_of_trl_but_for_dropout():
    ours = {field.name: field.default for field in fields(NeuronGRPOConfig)}
    assert [field.name for field in fields(trl.GRPOConfig) if ours[field.name] != field.default] == ["disable_dropout"]


def test_the_constructor_is_that_of_trl():
    theirs = list(inspect.signature(trl.GRPOTrainer).parameters)
    assert list(inspect.signature(NeuronGRPOTrainer).parameters) == [*theirs, "sampler"]


def test_every_listed_option_exists():
    listed = {*trl_options.HONOURED, *trl_options.WITHOUT_EFFECT, *trl_options.NOTICED, *trl_options.SAME_AS_DEFAULT}
    assert listed <= {field.name for field in fields(NeuronGRPOConfig) + fields(NeuronRLOOConfig)}


def test_every_other_option_is_refused_by_name():
    listed = {*trl_options.HONOURED, *trl_options.WITHOUT_EFFECT, *trl_options.NOTICED}
    others = [field.name for field in fields(NeuronGRPOConfig) if field.name not in listed]
    assert set(others) == set(trl_options.REFUSED), "Say of each new field of TRL's whether it is honoured."
    for name in others:
        with pytest.raises(ValueError, match=f"^{name}=.* is not supported"):
            NeuronGRPOConfig(**{name: 12345})


def test_the_token_is_in_no_error_and_is_not_written_out():
    with pytest.raises(ValueError, match="top_k") as caught:
        NeuronGRPOConfig(hub_token="secret", top_k=-5)
    assert "secret" not in str(caught.value) + NeuronGRPOConfig(hub_token="secret").to_json_string()


def test_an_option_set_later_is_refused_by_the_trainer():
    config = NeuronGRPOConfig()
    config.neftune_noise_alpha = 5
    with pytest.raises(ValueError, match="neftune_noise_alpha"):
        NeuronGRPOTrainer("unused", varied, config, ROWS)


def test_a_config_can_be_copied_and_extended():
    @dataclass
    class Mine(NeuronGRPOConfig):
        dataset_name: str = "a"

    copy = replace(Mine(dataset_name="b", experimental=True, gradient_accumulation_steps=2), beta=0.1)
    assert (copy.dataset_name, copy.beta, copy.generation_batch_size) == ("b", 0.1, 16)


@pytest.mark.parametrize("name", ["optimizers", "quantization_config", "tools", "environment_factory"])
def test_an_argument_that_is_not_honoured_is_refused(name):
    with pytest.raises(ValueError, match=name):
        neuron_trainer(**{name: [object()]})


def test_a_subclass_that_overrides_a_hook_of_trl_is_refused():
    class Mine(NeuronGRPOTrainer):
        def compute_loss(self): ...

    with pytest.raises(ValueError, match="Mine defines compute_loss"):
        neuron_trainer(cls=Mine)


def test_a_missing_torch_xla_is_said(monkeypatch):
    monkeypatch.setattr("neuron_impl.backends.find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match="needs torch-xla"):
        neuron_trainer({"backend": "xla"})


def test_rloo_has_the_defaults_and_the_arguments_of_trl():
    ours = {field.name: field.default for field in fields(NeuronRLOOConfig)}
    assert [field.name for field in fields(trl.RLOOConfig) if ours[field.name] != field.default] == ["disable_dropout"]
    assert "loss_type" not in ours
    theirs = list(inspect.signature(trl.RLOOTrainer).parameters)
    assert list(inspect.signature(NeuronRLOOTrainer).parameters)[: len(theirs)] == theirs


def test_a_trainer_refuses_the_config_of_the_other():
    with pytest.raises(ValueError, match="must be a NeuronRLOOConfig"):
        NeuronRLOOTrainer("unused", varied, NeuronGRPOConfig(), ROWS)
    with pytest.raises(ValueError, match="must be a NeuronGRPOConfig"):
        NeuronGRPOTrainer("unused", varied, NeuronRLOOConfig(), ROWS)


@pytest.mark.parametrize(
    ("ours", "theirs"), [(reference.GRPOConfig, trl.GRPOConfig), (reference.RLOOConfig, trl.RLOOConfig)]
)
def test_the_defaults_of_the_reference_are_those_of_trl(ours, theirs):
    defaults = {field.name: field.default for field in fields(theirs)}
    differing = {field.name for field in fields(ours) if defaults.get(field.name, field.default) != field.default}
    assert differing <= {"output_dir", "bf16", "optim", "lr_scheduler_kwargs"}
