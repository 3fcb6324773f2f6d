"""Describing a run: its options, its model, and what its trainer declares."""

from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

import torch

from grpo_runtime.data import is_stream
from grpo_runtime.options import CONVENTION_RULES
from grpo_runtime.pretrained import base_of

from ..api.declaration import FUNCTIONS, merged
from ..api.tensors import allows_tf32
from ..api.versions import installed_versions
from ..private.transformers import attention_of, revision_of
from ..subjects.declarations import check_entries
from ..trace.format import Header, Model
from ..trace.values import as_data
from .view import PRIVATE, TrainerView

CONVENTIONS = (*CONVENTION_RULES, "decay_by_name", "logged_loss")


def added_options(view: TrainerView) -> list[str]:
    config, known = view.trainer.args, {each.name for each in fields(view.library_config)}
    added = (each for each in fields(config) if each.name not in known and not PRIVATE.search(each.name))
    defaults = {
        each.name: each.default if each.default_factory is MISSING else each.default_factory() for each in added
    }
    return [name for name, default in defaults.items() if as_data(getattr(config, name)) != as_data(default)]


def declaration_of(view: TrainerView) -> dict[str, Any]:
    check_entries(declared := merged(view.conventions, type(view.trainer)))
    return declared


def header_of(view: TrainerView, steps: list[int]) -> Header:
    """Without the hashes of the frozen weights."""
    trainer, declared = view.trainer, declaration_of(view)
    weights, dataset = view.weights(), trainer.train_dataset
    is_tf32 = allows_tf32() and any(weight.is_cuda for weight in weights.values())
    return Header(
        trainer=f"{type(trainer).__module__}.{type(trainer).__qualname__}",
        versions=installed_versions(),
        algorithm=view.algorithm,
        options=view.options(),
        added_options=[] if hasattr(trainer, "conformance") else added_options(view),
        conventions={name: declared[name] for name in CONVENTIONS if name in declared},
        declared_functions=[name for name in FUNCTIONS if name in declared],
        continues_last_turn=view.continues_last_turn,
        template_stop_ids=view.template_stop_ids,
        adds_router_loss=view.adds_router_loss,
        precision=view.half_precision or ("tf32" if is_tf32 else "fp32"),
        data_parallel_size=view.data_parallel_size,
        dataset_rows=None if dataset is None or is_stream(dataset) else len(dataset),
        model=model_of(view.model, [name for name, weight in weights.items() if weight.requires_grad]),
        steps=steps,
    )


def model_of(model: Any, trainable: list[str]) -> Model:
    base, adapter = base_of(model), getattr(model, "active_peft_config", None)
    name, stops = base.config.name_or_path, base.generation_config.eos_token_id
    # FSDP2 gives a model a class of its own.
    classes = (cls for cls in type(base).__mro__ if not cls.__module__.startswith("torch."))
    return Model(
        name=str(Path(name).resolve()) if name and Path(name).is_dir() else name,
        revision=revision_of(base.config),
        class_name=next(cls.__name__ for cls in classes if not cls.__name__.startswith("FSDP")),
        config=as_data(base.config.to_dict()),
        attention=attention_of(base.config),
        eos_token_id=[] if stops is None else stops if isinstance(stops, list) else [stops],
        peft_config=as_data(adapter.to_dict()) if adapter else None,
        trainable=trainable,
    )


def why_no_oracle(model: Any) -> str:
    """Empty if the oracle can build this model again."""
    if any(not weight.is_floating_point() or weight.itemsize < 2 for weight in model.parameters()):
        return "The oracle has no quantised layers."
    if hasattr(model, "active_peft_config") and model.active_adapters != ["default"]:
        return "The oracle takes one adapter, which is named 'default'."
    return ""


def modules_with_dropout(model: Any) -> list[str]:
    def rate(module: Any) -> Any:
        if isinstance(module, torch.nn.Dropout):
            return module.p
        return next(filter(None, (vars(module).get(name) for name in ("attention_dropout", "dropout"))), 0)

    return [name for name, module in model.named_modules() if module.training and rate(module)]
