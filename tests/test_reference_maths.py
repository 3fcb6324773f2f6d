"""The reference against values worked out by hand."""

from math import e, log, nan, sqrt

import pytest
import torch
from pytest import approx

from conformance.models import build_model
from reference import GRPOConfig
from reference.advantages import group_advantages, total_reward
from reference.building import count_steps
from reference.objective import clipped_surrogate, kl_estimate, token_log_probs, token_losses, token_shares
from reference.precision import precision_of
from reference.sampling import cut_at_stop, next_token_probs
from scenarios.kinds import Model


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def flat(values):
    return values.flatten().tolist()


@pytest.mark.parametrize(
    ("scale", "expected"),
    [
        ("none", [-1, 0, 1, -2, -2, 4]),
        # The groups' variances are 2/2 and 24/2.
        ("group", [-1 / 1.0001, 0, 1 / 1.0001, *(value / (sqrt(12) + 1e-4) for value in (-2, -2, 4))]),
        # Both means are 2, so the rollout's variance is 26/5.
        ("batch", [value / (sqrt(5.2) + 1e-4) for value in (-1, 0, 1, -2, -2, 4)]),
    ],
)
def test_advantages(scale, expected):
    assert flat(group_advantages(tensor([[1, 2, 3], [0, 0, 6]]), scale)) == approx(expected, rel=1e-12)


def test_unscored_completions_leave_their_group():
    found = group_advantages(tensor([[1, nan, 3], [nan, nan, 5], [nan, nan, nan]]), "group")
    size = 1 / (sqrt(2) + 1e-4)
    assert flat(found) == approx([-size, 0, size, 0, 0, 0, 0, 0, 0])


def test_total_reward():
    found = total_reward(tensor([[1, 2], [nan, 2], [nan, nan]]), tensor([10, 0.5]))
    assert flat(found) == approx([11, 1, nan], nan_ok=True)


def test_log_probs_and_entropy_at_a_temperature():
    # At temperature 2, odds of 1:9 become 1:3.
    log_probs, entropy = token_log_probs(tensor([[[0, log(9)]]]), torch.tensor([[1]]), 2.0)
    assert log_probs.item() == approx(log(0.75))
    assert entropy.item() == approx(2 * log(2) - 0.75 * log(3))


def test_clipping_stops_the_gradient_only_where_the_ratio_has_gone_the_way_of_the_advantage():
    ratio = tensor([[0.5, 1.25, 1.5]] * 2).requires_grad_()
    losses = clipped_surrogate(ratio, tensor([2, -2]), low=0.2, high=0.3)
    losses.sum().backward()
    assert flat(losses) == approx([-1, -2.5, -2.6, 1.6, 2.5, 3])
    assert flat(ratio.grad) == approx([-2, -2, 0, 0, 2, 2])


def test_kl_estimate():
    assert flat(kl_estimate(tensor([0, 1, log(0.5)]))) == approx([0, e - 2, log(2) - 0.5])


@pytest.mark.parametrize(("corrected", "loss", "slope"), [(False, 1 - log(2), -1), (True, 2 - 2 * log(2), -2 * log(2))])
def test_kl_term_and_its_gradient(corrected, loss, slope):
    # The policy is 0.2, the old one 0.1 and the reference 0.4: the ratio is 2, and d is log 2.
    log_probs = tensor([[log(0.2)]]).requires_grad_()
    config = GRPOConfig(beta=1.0, use_bias_correction_kl=corrected)
    losses, _ = token_losses(
        log_probs, tensor([[log(0.1)]]), tensor([[log(0.4)]]), tensor([0]), torch.tensor([[True]]), config
    )
    losses.backward()
    assert (losses.item(), log_probs.grad.item()) == approx((loss, slope))


def test_an_overflow_in_padding_does_not_reach_the_gradient():
    log_probs = tensor([[-1, -1e4]]).requires_grad_()
    mask = torch.tensor([[True, False]])
    losses, _ = token_losses(
        log_probs, tensor([[-1, -2e4]]), tensor([[-1, 0]]), tensor([3]), mask, GRPOConfig(beta=1.0)
    )
    (losses * mask).sum().backward()
    assert flat(log_probs.grad) == approx([-3, 0])


@pytest.mark.parametrize(
    ("loss_type", "short", "long"), [("grpo", 1 / 3, 1 / 9), ("dapo", 1 / 4, 1 / 4), ("dr_grpo", 1 / 15, 1 / 15)]
)
def test_token_shares(loss_type, short, long):
    shares = token_shares(tensor([[1, 0, 0], [1, 1, 1], [0, 0, 0]]), loss_type, max_completion_length=5)
    assert flat(shares) == approx([short, 0, 0, long, long, long, 0, 0, 0])


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ((1, 0, 1, None), [0.1, 0.4, 0.2, 0.3]),
        ((0.5, 0, 1, None), [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ((1, 2, 1, None), [0, 4 / 7, 0, 3 / 7]),
        ((1, 0, 0.75, None), [0, 4 / 9, 2 / 9, 3 / 9]),
        ((1, 3, 0.75, None), [0, 4 / 7, 0, 3 / 7]),  # 7/9 of what top-k left is enough.
        ((1, 0, 1, 0.6), [0, 4 / 7, 0, 3 / 7]),
        ((1, 99, 1, None), [0.1, 0.4, 0.2, 0.3]),
    ],
)
def test_sampling_filters(filters, expected):
    assert flat(next_token_probs(tensor([[1, 4, 2, 3]]).log(), *filters)) == approx(expected)


def test_the_first_stop_token_is_kept():
    assert cut_at_stop([7, 3, 8, 2], {2, 3}) == [7, 3]
    assert cut_at_stop([7, 8], {2}) == [7, 8]


def test_steps_of_an_epoch_count():
    # 5 rollouts of 4 micro-batches, used twice, make 20 steps of 2.
    config = GRPOConfig(steps_per_generation=4, gradient_accumulation_steps=2, num_iterations=2, num_train_epochs=1.5)
    assert count_steps(5, config) == 30


def test_fp64_holds_throughout_the_model():
    """A step of 1e-9 is lost wherever the model passes through fp32, and the slope would then be noise."""
    model, ids = build_model(Model()).double(), torch.tensor([[1, 9, 12, 30]])
    weight = model.get_input_embeddings().weight

    def value():
        with precision_of(model, bf16=False):
            return model(input_ids=ids).logits[0, -1, 5]

    before = value()
    before.backward()
    weight.data[9, 0] += 1e-9
    assert (value() - before).item() / 1e-9 == approx(weight.grad[9, 0].item(), rel=1e-4)
