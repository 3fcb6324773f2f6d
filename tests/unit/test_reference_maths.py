"""The reference against values worked out on paper."""

from math import e, exp, inf, log, nan, sqrt

import pytest
import torch
from pytest import approx

from conformance.fixtures.models import build_model
from reference.advantages import Groups, grpo_advantages, rloo_advantages, total_reward
from reference.config import Config, RLOOConfig
from reference.logprobs import precision_of, token_log_probs
from reference.losses import LOSS_TYPES, LossInputs, vespo_weight
from reference.metrics import update_metrics
from reference.model import count_steps
from reference.objective import adapted_entropy_coef, grpo_loss, kl_term, rloo_loss
from reference.sampling import cut_at_stop, next_token_probs
from scenarios.kinds import Model


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def flat(values):
    return values.flatten().tolist()


def groups(rewards, weights=None, kl=None):
    rewards_PGF = tensor(rewards) if weights else tensor(rewards)[..., None]
    ones_PG = torch.ones(rewards_PGF.shape[:2])
    return Groups(rewards_PGF, tensor(weights or [1]), ones_PG, tensor(kl) if kl else 0 * ones_PG)


def batch(ratios, advantages, mask=None, ref_over_policy=1.0, entropy=None, **more):
    """Every log-prob is -1."""
    log_ratios = tensor(ratios).log()
    log_probs = torch.full_like(log_ratios, -1).requires_grad_()
    mask = torch.ones_like(log_ratios).bool() if mask is None else torch.tensor(mask).bool()
    entropy = (tensor(entropy) if entropy else torch.ones_like(log_ratios)).requires_grad_()
    ref = -1 + tensor(ref_over_policy).log().expand_as(log_ratios)
    return LossInputs(log_probs, entropy, -1 - log_ratios, ref, tensor(advantages), mask, **{"mean_tokens": 1} | more)


def loss_and_gradient(inputs, loss=grpo_loss, config_class=Config, **options):
    value = loss(inputs, config_class(**options))
    value.backward()
    return [value.item(), *flat(inputs.log_probs_BT.grad)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"scale_rewards": "none"}, [-1, 0, 1, -2, -2, 4]),
        # The groups' variances are 2/2 and 24/2.
        ({}, [-1 / 1.0001, 0, 1 / 1.0001, *(value / (sqrt(12) + 1e-4) for value in (-2, -2, 4))]),
        # Both means are 2, so the rollout's variance is 26/5.
        ({"scale_rewards": "batch"}, [value / (sqrt(5.2) + 1e-4) for value in (-1, 0, 1, -2, -2, 4)]),
        ({"std_correction": 0, "std_epsilon": 0}, [-sqrt(1.5), 0, sqrt(1.5), -sqrt(0.5), -sqrt(0.5), sqrt(2)]),
    ],
)
def test_advantages(options, expected):
    found = grpo_advantages(groups([[1, 2, 3], [0, 0, 6]]), Config(**options))
    assert flat(found) == approx(expected, rel=1e-12)


def test_unscored_completions_leave_their_group():
    found = grpo_advantages(groups([[1, nan, 3], [nan, nan, 5], [nan, nan, nan]]), Config())
    size = 1 / (sqrt(2) + 1e-4)
    assert flat(found) == approx([-size, 0, size, 0, 0, 0, 0, 0, 0])


def test_each_reward_normalised_before_the_sum():
    # The rewards become (-1, 0, 1), (1, -1, 0) and, being equal, zeros. The sum (1, -2, 1) has a variance of 3.
    config = Config(multi_objective_aggregation="normalize_then_sum", std_epsilon=0)
    found = grpo_advantages(groups([[[1, 30, 7], [2, 10, 7], [3, 20, 7]]], weights=[1, 2, 5]), config)
    assert flat(found) == approx([value / sqrt(3) for value in (1, -2, 1)])


def test_total_reward():
    found = total_reward(tensor([[1, 2], [nan, 2], [nan, nan]]), tensor([10, 0.5]))
    assert flat(found) == approx([11, 1, nan], nan_ok=True)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"beta": 0}, [-3, -1.5, 4.5, 0]),
        ({"beta": 0, "reward_clip_range": (2, 4)}, [-1, -1, 2, 0]),
        ({"beta": 0.5}, [-4, -1, 5, 0]),  # The rewards become 0, 2 and 6.
        ({"beta": 0.5, "normalize_advantages": True}, [value / (sqrt(21) + 1e-4) for value in (-4, -1, 5, 0)]),
    ],
)
def test_leave_one_out(options, expected):
    rollout = groups([[1, 2, 6, nan], [nan, 3, nan, nan]], kl=[[2, 0, 0, 0], [0] * 4])
    assert flat(rloo_advantages(rollout, RLOOConfig(**options))) == approx([*expected, 0, 0, 0, 0])


def test_rloo_clips_the_product_of_the_ratios():
    found = loss_and_gradient(batch([[2, 0.55], [1.1, 1.1]], [2, 4]), rloo_loss, RLOOConfig)
    assert found == approx([-(2.2 + 4.8) / 2, -1.1, -1.1, 0, 0])


def test_log_probs_and_entropy_at_a_temperature():
    # At temperature 2, odds of 1:9 become 1:3. An impossible token adds nothing.
    logits = tensor([[[0, log(9), -inf]]]).requires_grad_()
    log_probs, entropy = token_log_probs(logits, torch.tensor([[1]]), 2.0)
    entropy.backward()
    assert log_probs.item() == approx(log(0.75))
    assert entropy.item() == approx(2 * log(2) - 0.75 * log(3))
    assert flat(logits.grad) == approx([3 / 32 * log(3), -3 / 32 * log(3), 0])


@pytest.mark.parametrize(("delta", "last", "slope"), [(None, 3, 3), (1.4, 2.8, 0)])
def test_clipping_stops_the_gradient_only_where_the_ratio_has_gone_the_way_of_the_advantage(delta, last, slope):
    found = loss_and_gradient(batch([[0.5, 1.25, 1.5]] * 2, [2, -2]), epsilon_high=0.3, delta=delta)
    assert found == approx([-1 - 2.5 - 2.6 + 1.6 + 2.5 + last, -1, -2.5, 0, 0, 2.5, slope])


def test_a_sequence_ratio_is_a_geometric_mean():
    inputs = batch([[4, 0.3025, 99]], [2], mask=[[1, 1, 0]])
    found = loss_and_gradient(inputs, importance_sampling_level="sequence", loss_type="grpo")
    assert found == approx([-2.2, -1.1, -1.1, 0])


def test_cispo():
    found = loss_and_gradient(batch([[0.5, 3, 7]], [2]), loss_type="cispo")
    assert found == approx([17, -1, -6, -10])


def test_sapo():
    # sigmoid(log 3) is 3/4, with a slope of 3/16.
    ratios = [1 + log(3) / 2, 1 + log(3) / 4]
    inputs = batch([[ratio] for ratio in ratios], [2, -2])
    found = loss_and_gradient(inputs, loss_type="sapo", sapo_temperature_pos=2, sapo_temperature_neg=4)
    assert found == approx([(-3 + 1.5) / 2, -0.75 * ratios[0], 0.75 * ratios[1]])


def test_vespo():
    good, bad = 2**2 * exp(-3), 0.5**3 * exp(1)
    found = loss_and_gradient(batch([[4, 0.5], [1, 0.5]], [1, -1]), loss_type="vespo")
    assert found == approx([2 * (good - bad), -good, -good, bad, bad])


def test_vespo_bounds_its_log_ratios_and_its_lambda():
    inputs = batch([[exp(30), exp(-20)], [exp(-30), exp(20)], [1e-6, 1e-6], [exp(9), 1]], [1] * 4)
    weights = vespo_weight(inputs, Config(loss_type="vespo", vespo_k_pos=1, vespo_lambda_pos=0))
    expected = [1, 1, 1e-8 * exp(1e-4), exp(9 + 1e-4 * (1 - exp(9)))]
    assert flat(weights) == approx(expected, rel=1e-6, abs=0)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, e - 2, log(2) - 0.5]),
        ({"kl_estimator": "k2"}, [0, 0.5, log(2) ** 2 / 2]),
        ({"kl_estimator": "k1"}, [0, -1, log(2)]),
        ({"kl_estimator": "abs"}, [0, 1, log(2)]),
        ({"kl_clamp": 0.5}, [0, 0.5, log(2) - 0.5]),
        ({"kl_log_ratio_clamp": 0.5}, [0, sqrt(e) - 1.5, 1 / sqrt(e) - 0.5]),
    ],
)
def test_kl_estimates(options, expected):
    assert flat(kl_term(batch([[1, 1, 1]], [0], ref_over_policy=[1, e, 0.5]), Config(**options))) == approx(expected)


@pytest.mark.parametrize(("corrected", "loss", "slope"), [(False, 1 - log(2), -1), (True, 2 - 2 * log(2), -2 * log(2))])
def test_kl_term_and_its_gradient(corrected, loss, slope):
    found = loss_and_gradient(batch([[2]], [0], ref_over_policy=2), beta=1.0, use_bias_correction_kl=corrected)
    assert found == approx([loss, slope])


def test_kl_is_corrected_by_token_under_sequence_ratios():
    inputs = batch([[1, 1]], [0], ref_over_policy=[2, 1])
    assert loss_and_gradient(inputs, beta=1.0, importance_sampling_level="sequence")[1:] == approx([-log(2), 0])


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_an_overflow_in_padding_does_not_reach_the_gradient(loss_type):
    inputs = batch([[1, 1]], [3], mask=[[1, 0]])
    inputs.old_log_probs_BT[0, 1], inputs.ref_log_probs_BT = -1e4, tensor([[-1, 1e4]])
    assert loss_and_gradient(inputs, beta=1.0, loss_type=loss_type, max_completion_length=1)[1:] == approx([-3, 0])


@pytest.mark.parametrize(
    ("options", "short", "long"),
    [
        ({"loss_type": "grpo"}, 1 / 3, 1 / 9),
        ({"loss_type": "grpo", "empty_in_mean": False}, 1 / 2, 1 / 6),
        ({"loss_type": "dapo"}, 1 / 7, 1 / 7),
        ({"loss_type": "bnpo"}, 1 / 4, 1 / 4),
        ({"loss_type": "dr_grpo"}, 1 / 15, 1 / 15),
        ({"loss_type": "luspo"}, 1 / 3, 1 / 3),
    ],
)
def test_token_weights(options, short, long):
    inputs = batch([[1] * 3] * 3, [-1] * 3, mask=[[1, 0, 0], [1, 1, 1], [0, 0, 0]], mean_tokens=7)
    weights = loss_and_gradient(inputs, max_completion_length=5, **options)[1:]
    assert weights == approx([short, 0, 0, long, long, long, 0, 0, 0])


def test_the_off_policy_mask_drops_only_bad_completions_that_have_become_unlikely():
    inputs = batch([[0.5], [0.5], [0.7], [3]], [1, -1, -1, -1])
    assert loss_and_gradient(inputs, off_policy_mask_threshold=0.5, epsilon=0.9)[1:] == approx([-0.5, 0, 0.7, 3])


def test_the_entropy_quantile_and_the_bonus():
    # The median of 1, 2, 3 and 4 lets 3 and 4 through.
    inputs = batch([[1] * 5], [1], mask=[[1, 1, 1, 1, 0]], entropy=[[4, 1, 3, 2, 9]], entropy_coef=0.1)
    assert loss_and_gradient(inputs, top_entropy_quantile=0.5, entropy_coef=0.1) == approx([-2.35, -1, 0, -1, 0, 0])
    assert flat(inputs.entropy_BT.grad) == approx([-0.05, 0, -0.05, 0, 0])


@pytest.mark.parametrize(
    ("coef", "entropy", "expected"),
    [(0.2, 1, (0.5, 0.5)), (0.5, 0, (0.6, 0.6)), (0.5, 2, (0.2, 0)), (0.2, 2, (0.1, 0))],
)
def test_the_adaptive_coefficient(coef, entropy, expected):
    config = Config(entropy_target=1, entropy_coef_delta=0.3, entropy_coef_min=0.1, entropy_coef_max=0.6)
    assert adapted_entropy_coef(coef, entropy, config) == approx(expected)


@pytest.mark.parametrize(("by_micro_batch", "mean"), [(False, 1), (True, 4 / 3)])
def test_metrics_over_tokens_or_over_micro_batches(by_micro_batch, mean):
    logged = [{"kl": tensor(values)} for values in ([4], [0, 0, 0], [])]
    assert update_metrics(logged, by_micro_batch) == approx({"kl": mean})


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
    config = Config(steps_per_generation=4, gradient_accumulation_steps=2, num_iterations=2, num_train_epochs=1.5)
    assert count_steps(5 * config.prompts_per_rollout, config) == 30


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
