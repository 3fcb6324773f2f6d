import pytest
import torch
from helpers import neuron_trainer, reference_trainer
from hypothesis import given
from hypothesis import strategies as st
from torch_xla.debug import metrics

import neuron_impl
import reference
from conformance.checks.counting import xla_counters

BOTH = pytest.mark.parametrize(
    "truncate",
    [reference.truncate_with_protected_tokens, neuron_impl.truncate_with_protected_tokens],
    ids=["plain", "tuned"],
)
TRAINERS = pytest.mark.parametrize("build", [reference_trainer, neuron_trainer])


def cut(truncate, ids, mask, *args):
    return tuple(each.tolist() for each in truncate(torch.tensor(ids), torch.tensor(mask), *args))


@BOTH
def test_protected_tokens_and_the_rightmost_others_stay_in_order(truncate):
    ids = [[1, 5, 2, 6, 7, 8], [0, 0, 0, 0, 9, 2], [3, 4, 5, 6, 7, 8]]
    mask = [[1] * 6, [0, 0, 0, 0, 1, 1], [1] * 6]
    assert cut(truncate, ids, mask, 4, [1, 2]) == (
        [[1, 2, 7, 8], [0, 0, 9, 2], [5, 6, 7, 8]],
        [[1] * 4, [0, 0, 1, 1], [1] * 4],
    )


@BOTH
def test_padding_is_not_protected_by_its_id(truncate):
    assert cut(truncate, [[2, 2, 2, 2, 5, 6]], [[0, 0, 0, 1, 1, 1]], 2, [2]) == ([[2, 6]], [[1, 1]])


@BOTH
def test_padding_moves_to_the_left(truncate):
    assert cut(truncate, [[5, 6, 9, 9]], [[1, 1, 0, 0]], 3, []) == ([[9, 5, 6]], [[0, 1, 1]])


@BOTH
def test_too_many_protected_tokens_name_the_row_and_the_length(truncate):
    with pytest.raises(ValueError, match=r"Row 1 has 3 protected tokens, and cannot be cut to 2. A length of 3 would"):
        cut(truncate, [[1, 5, 6, 7], [1, 1, 5, 1]], [[1] * 4] * 2, 2, [1])


@st.composite
def batches(draw):
    rows, width = draw(st.integers(0, 4)), draw(st.integers(1, 12))
    ids, mask = (
        torch.tensor(draw(st.lists(values, min_size=rows * width, max_size=rows * width)), dtype=dtype).view(
            rows, width
        )
        for values, dtype in (
            (st.sampled_from([0, 1, 2, 3, 4, 5, 151_643]), draw(st.sampled_from([torch.int64, torch.int32]))),
            (st.sampled_from([0, 1, 1]), draw(st.sampled_from([torch.int64, torch.bool, torch.float32]))),
        )
    )
    return ids, mask, draw(st.integers(1, 14)), draw(st.lists(st.sampled_from([0, 1, 2, 151_643]), max_size=3))


def outcome(truncate, *batch):
    try:
        return [(each.tolist(), each.dtype, each.shape) for each in truncate(*batch)]
    except ValueError as error:
        return str(error)


@given(batches(), batches(), batches())
def test_the_tuned_one_agrees_with_the_plain_loop(first, second, third):
    for batch in (first, second, third):
        tuned = outcome(neuron_impl.truncate_with_protected_tokens, *batch)
        assert tuned == outcome(reference.truncate_with_protected_tokens, *batch)


def test_on_xla_it_is_one_graph_and_one_read_with_nothing_on_the_host():
    def batch(seed):
        generator = torch.Generator().manual_seed(seed)
        lengths = torch.randint(1, 41, (7, 1), generator=generator)
        return torch.randint(20, (7, 40), generator=generator), (torch.arange(40) >= 40 - lengths).long()

    metrics.clear_all()
    on_device = [[each.to("xla") for each in batch(seed)] for seed in range(3)]
    results = [neuron_impl.truncate_with_protected_tokens(*each, 17, [0, 3]) for each in on_device]
    assert xla_counters() == {"compiles": 1, "reads": 3, "fallbacks": []}
    for seed, found in enumerate(results):
        expected = reference.truncate_with_protected_tokens(*batch(seed), 17, [0, 3])
        assert [each.cpu().tolist() for each in found] == [each.tolist() for each in expected]
    assert xla_counters()["compiles"] == 1


def test_the_trainer_calls_the_tuned_one_on_the_whole_batch(monkeypatch):
    trainer, shapes = neuron_trainer({"max_prompt_length": 3, "max_steps": 1, "shuffle_dataset": False}), []

    def noted(ids, *args):
        shapes.append(tuple(ids.shape))
        return neuron_impl.truncate_with_protected_tokens(ids, *args)

    monkeypatch.setattr("neuron_impl.rollout.prompts.truncate_with_protected_tokens", noted)
    trainer.train()
    assert shapes == [(2, 5)]
    assert trainer.state.log_history[0]["prompts/truncated"] == 2


def test_a_row_that_cannot_be_cut_is_named_before_training():
    rows = [{"prompt": "w7 w8"}] * 70 + [{"prompt": "w9 w9 w9 w9 w8"}]
    with pytest.raises(ValueError, match=r"Row 70 of train_dataset has 4 protected tokens.*Raise that to 4"):
        neuron_trainer({"max_prompt_length": 3, "protected_tokens": [9]}, rows=rows)


@TRAINERS
@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"protected_tokens": [1]}, {}, "no effect without max_prompt_length"),
        ({"max_prompt_length": 0}, {}, "max_prompt_length=0 is not supported"),
        ({"max_prompt_length": 4, "protected_tokens": ["<bos>"]}, {}, "a list of token ids"),
        ({"max_prompt_length": 4}, {"rollout_func": print}, "cannot apply to a rollout_func"),
    ],
)
def test_what_cannot_be_honoured_is_refused(build, options, arguments, message):
    with pytest.raises(ValueError, match=message):
        build(options, **arguments)
