"""The reference's `selection` and `token_advantages`, against what is known without the oracle."""

import pytest
import torch
from helpers import ROWS, SMALL, reference_trainer, varied, weights_of

from conformance.fixtures.models import build_model, build_tokenizer
from grpo_runtime.checkpoint.format import read_state
from reference import Config, Trainer
from reference.config import RLOOConfig
from scenarios.kinds import Model

COMPLETIONS = [[9, 2], [10, 11, 12, 2], [13, 10, 2], [14, 15, 16, 17, 2]]


def trainer_of(config_class=Config, **options):
    config = config_class(**SMALL | {"use_cpu": True, "optim": "sgd", "max_grad_norm": 0, "max_steps": 1} | options)

    def sampler(prompt_ids, seeds):
        return COMPLETIONS[: config.num_generations] * config.prompts_per_rollout

    model = build_model(Model()).double()
    return Trainer(model, varied, config, ROWS, processing_class=build_tokenizer(), sampler=sampler)


def trained(trainer):
    trainer.train()
    return weights_of(trainer.model)


@pytest.mark.parametrize(
    "options", [*({"loss_type": each} for each in ("dapo", "grpo", "dr_grpo", "luspo")), {"config_class": RLOOConfig}]
)
def test_a_removed_completion_is_as_if_it_had_not_been_sampled(options):
    selecting = trainer_of(per_device_train_batch_size=2, gradient_accumulation_steps=4, **options)
    selecting.selection = lambda groups: groups.kept_PG & (torch.arange(4) < 3)
    smaller = trainer_of(num_generations=3, per_device_train_batch_size=6, **options)
    torch.testing.assert_close(trained(selecting), trained(smaller), rtol=0, atol=1e-12)


@pytest.mark.parametrize("way", ["removed", "masked", "zeroed"])
def test_dropping_everything_moves_nothing(way):
    trainer = trainer_of(dropped_in_loss=way, loss_type="grpo")
    trainer.selection, start = lambda groups: ~groups.kept_PG, weights_of(trainer.model)
    assert trained(trainer).equal(start)


def test_each_token_is_weighted_by_its_own_advantage():
    trainer = trainer_of()
    trainer.token_advantages = lambda groups, _: torch.where(groups.mask_PGT, groups.tokens_PGT, torch.nan)
    tokens = [token for completion in COMPLETIONS for token in completion]
    assert trainer.step()["loss"] == pytest.approx(-sum(tokens) / len(tokens))


@pytest.mark.parametrize(("reads", "passes"), [(0, 2), (2, 3)])
def test_entropies_cost_one_forward_pass_and_only_if_they_are_read(reads, passes):
    trainer, calls = trainer_of(), []
    trainer.model.register_forward_hook(lambda *_: calls.append(1))
    if reads:
        trainer.token_advantages = lambda groups, _: sum(groups.old_entropy_PGT() for _ in range(reads))
    trainer.step()
    assert len(calls) == passes


def test_rloo_refuses_token_advantages():
    trainer = trainer_of(RLOOConfig)
    trainer.token_advantages = lambda groups, _: groups.old_log_probs_PGT
    with pytest.raises(ValueError, match="RLOO takes a whole completion"):
        trainer.step()


def test_a_stock_run_saves_no_field_that_format_1_was_released_without(tmp_path):
    trainer = reference_trainer({"num_iterations": 2, "output_dir": str(tmp_path)})
    trainer.step()
    state = read_state(trainer.save_checkpoint(tmp_path / "saved"), "GRPOConfig", trainer.args.runtime)
    assert "mask_BT" in state["rollout"]
    assert not {"token_advantages_BT", "kept_fraction"} & state["rollout"].keys()
