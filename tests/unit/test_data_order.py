import torch

from neuron_impl.rollout.data_order import DatasetOrder


def test_a_rollout_has_the_same_examples_however_it_is_reached():
    forwards, jumping = (DatasetOrder(range(7), size=3, shuffle=True, seed=1) for _ in range(2))
    expected = [forwards.examples(rollout) for rollout in range(8)]
    assert len(set(map(tuple, expected))) > 4
    for rollout in (5, 7, 0, 4, 4, 3):
        assert jumping.examples(rollout) == expected[rollout]


def test_each_epoch_is_shuffled_once(monkeypatch):
    calls, randperm = [], torch.randperm
    monkeypatch.setattr(torch, "randperm", lambda *args, **kwargs: calls.append(args) or randperm(*args, **kwargs))
    order = DatasetOrder(range(4), size=2, shuffle=True, seed=1)
    for rollout in range(100):
        order.examples(rollout)
    assert len(calls) == 50
