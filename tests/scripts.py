"""Running one script with TRL's trainer and with ours, on the same rollouts."""

from collections import defaultdict
from functools import partial
from tempfile import TemporaryDirectory

import torch
import trl
from datasets import Dataset
from helpers import ROWS, SMALL

import neuron_impl
from conformance.subjects.trl.trainer import playing

OPTIONS = SMALL | {"optim": "sgd", "learning_rate": 0.1, "use_cpu": True, "bf16": False, "shuffle_dataset": False}
OPTIONS |= {"save_strategy": "no", "disable_tqdm": True, "disable_dropout": True}


def trainable(model):
    return {name: weight.detach().cpu().clone() for name, weight in model.named_parameters() if weight.requires_grad}


def trained_by_both(script, algorithm="GRPO", rows=ROWS):
    """How far our update is from TRL's. `script` takes a trainer's class, its config's, and options, and builds it.

    Our trainer samples for itself, and TRL is then played what that has sampled after the same tokens.
    """
    with TemporaryDirectory() as folder:
        dataset = {"train_dataset": Dataset.from_list(rows)} if rows else {}

        def built(package, prefix, **options):
            build, config_class = (getattr(package, f"{prefix}{algorithm}{kind}") for kind in ("Trainer", "Config"))
            return script(
                partial(build, **dataset), config_class, OPTIONS | options | {"output_dir": f"{folder}/{prefix}"}
            )

        ours, turns = built(neuron_impl, "Neuron", backend="eager"), defaultdict(list)
        start, assemble = trainable(ours.model), ours.generator.assemble

        def recorded(trajectories, *rest):
            for each in trajectories:
                for place, is_sampled in enumerate(each.counted):
                    if is_sampled and (not place or not each.counted[place - 1]):
                        rest_of_turn = each.completion_ids[place:][: [*each.counted[place:], False].index(False)]
                        turns[(*each.prompt_ids, *each.completion_ids[:place])].append(rest_of_turn)
            return assemble(trajectories, *rest)

        def played(histories):
            length, filler = ours.args.max_completion_length, [ours.processing_class.eos_token_id]
            return [((turns[tuple(ids)] or [[]]).pop(0) + filler * length)[:length] for ids in histories]

        ours.generator.assemble = recorded
        ours.train()
        theirs = built(trl, "")
        theirs.model.load_state_dict(start, strict=False)
        theirs.model.generate = playing(played)
        theirs.train()
    assert not any(turns.values()), "TRL has not sampled after the same tokens."
    found, right = (
        torch.cat([(each[name] - start[name]).flatten() for name in start])
        for each in map(trainable, (ours.model, theirs.model))
    )
    return ((found - right).norm() / right.norm()).item()
