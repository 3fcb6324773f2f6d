"""Work that is left out, since it would change nothing."""

import pytest
import torch
from helpers import ROWS, neuron_trainer, weights_of

from conformance.fixtures.models import build_model
from neuron_impl.algorithm.losses import LOSS_TYPES, LossType
from neuron_impl.training.programs import Learner
from scenarios.kinds import Model
from scenarios.vocabulary import EOS, ORDINARY

FOUR_GROUPS = {"per_device_train_batch_size": 16, "max_row_tokens": 64, "optim": "sgd", "learning_rate": 0.1}
TIMES_AND_SHAPES = ("step_time", "padding_ratio")


def every_other_group_flat(completions, **_):
    return [index % 4 * (index // 4 % 2) for index in range(len(completions))]


def trained(options, monkeypatch, skips=True):
    """The weights, the log, and the advantages in each row that got a backward pass."""
    rows, accumulate = [], Learner.accumulate

    def noted(self, gradients, row, *others):
        rows.append([each.advantage for each in row.trajectories])
        return accumulate(self, gradients, row, *others)

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "accumulate", noted)
        options = FOUR_GROUPS | {"try_largest_first": False, "skip_flat_groups": bool(skips)} | options
        trainer = neuron_trainer(options, every_other_group_flat, ROWS * 2)
        trainer.train()
    log = [{key: each[key] for key in each if key not in TIMES_AND_SHAPES} for each in trainer.state.log_history[:-1]]
    return weights_of(trainer.model), log, rows


@pytest.mark.parametrize("loss_type", list(LOSS_TYPES))
def test_flat_groups_get_no_backward_pass_and_the_update_and_the_log_stay(loss_type, monkeypatch):
    options = {"loss_type": loss_type, "num_iterations": 2}
    (weights, log, rows), (all_weights, all_log, all_rows) = (trained(options, monkeypatch, each) for each in (1, 0))
    assert all(map(all, rows)) and 2 * sum(map(len, rows)) == sum(map(len, all_rows))
    torch.testing.assert_close(weights, all_weights)
    assert log == [pytest.approx(each, rel=1e-4, abs=1e-6) for each in all_log]


@pytest.mark.parametrize("options", [{"beta": 0.1}, {"entropy_coef": 0.1}, {"loss_type": "pulled"}])
def test_they_get_one_if_the_loss_has_a_gradient_without_an_advantage(options, monkeypatch):
    pulled = LossType(lambda slots, numbers: slots.log_ratio_T**2 - slots.ratio() * slots.advantages_T, "own tokens")
    monkeypatch.setitem(LOSS_TYPES, "pulled", pulled)
    assert sum(map(len, trained(options | {"max_steps": 1}, monkeypatch)[2])) == 16


def test_they_get_none_though_the_whole_batch_would_fit_one_row(monkeypatch):
    assert [all(row) for row in trained({"max_row_tokens": 512, "max_steps": 1}, monkeypatch)[2]] == [True]


def test_on_xla_only_the_first_row_of_a_shape_gets_one(monkeypatch):
    options = {"prompt_buckets": [16], "verify_model": False, "num_iterations": 2, "max_steps": 3}
    weights, log, rows = trained(options | {"backend": "xla"}, monkeypatch)
    all_weights, all_log, all_rows = trained(options, monkeypatch, skips=False)
    assert all(map(any, rows[1:])) and sum(map(len, rows)) < sum(map(len, all_rows))
    torch.testing.assert_close(weights, all_weights)
    assert log == [pytest.approx(each, rel=1e-4, abs=1e-6) for each in all_log]


def test_a_long_run_on_xla_compiles_both_passes_in_its_first_step():
    rewards = iter([[0] * 8, [*range(8)], [0] * 8])
    options = {"backend": "xla", "prompt_buckets": [16], "verify_model": False, "max_steps": 20}
    trainer, compiled = neuron_trainer(options, lambda **_: next(rewards, [0] * 8)), {}
    trainer.backend.on_compile = lambda program, _: compiled.update({program: trainer.state.global_step})
    trainer.train()
    assert "Learner.scored" in compiled and set(compiled.values()) == {0}


def test_in_eager_mode_the_model_reads_a_shared_prefix_once_and_no_padding():
    """Counted at the embedding, on completions that stop early. With BOS, the prefix has 6 tokens."""
    rows = [{"prompt": f"w40 w41 w42 w43 w44 {row['prompt']}"} for row in ROWS]
    model = build_model(Model(stop_ids=(EOS, *ORDINARY[:5])))
    options = {"max_steps": 1, "max_completion_length": 20, "skip_flat_groups": False}
    trainer, read = neuron_trainer(options, rows=rows, model=model), []
    embedding = trainer.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, ids, output: read.extend(ids[0][0]) if output.requires_grad else None)
    trainer.train()
    samples = trainer.last_update.samples
    prompts, lengths = {tuple(each.prompt_ids) for each in samples}, [len(each.completion_ids) for each in samples]
    assert len(set(lengths)) > 2 and len(read) == 6 + sum(len(prompt) - 7 for prompt in prompts) + sum(lengths)


def test_a_dataset_is_gone_through_once_before_the_first_step():
    class Counted(list):
        read = 0

        def __iter__(self):
            for row in super().__iter__():
                self.read += 1
                yield row

    neuron_trainer(rows=(rows := Counted(ROWS * 10)))
    assert rows.read == len(rows) + 1  # The first is also checked before the model is loaded.
