"""Work that is left out, since it would change nothing."""

import pytest
import torch
from helpers import ROWS, neuron_trainer, weights_of

from neuron_impl.algorithm.losses import LOSS_TYPES, LossType
from neuron_impl.training.programs import Learner
from neuron_impl.training.step import Updater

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
        if not skips:
            patch.setattr(Updater, "skips_flat_rows", False)
        trainer = neuron_trainer(FOUR_GROUPS | {"try_largest_first": False} | options, every_other_group_flat, ROWS * 2)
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


def test_a_dataset_is_gone_through_once_before_the_first_step():
    class Counted(list):
        read = 0

        def __iter__(self):
            for row in super().__iter__():
                self.read += 1
                yield row

    neuron_trainer(rows=(rows := Counted(ROWS * 10)))
    assert rows.read == len(rows) + 1  # The first is also checked before the model is loaded.
