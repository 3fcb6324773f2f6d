"""What a subject holds beyond a right update: its share of the bytes, and the files that it saved."""

from collections.abc import Iterator
from pathlib import Path

import torch
from peft import PeftModel
from peft.utils import get_peft_model_state_dict, load_peft_weights
from transformers import AutoModelForCausalLM

from scenarios.kinds import Run, Sharded

from ..api.results import Finding
from ..api.tensors import copies
from ..fixtures.models import saved_model
from ..fixtures.runs import Observation


def shares_held(scenario: Sharded, found: Observation) -> Iterator[Finding]:
    for kind, limit in {"weights": scenario.most_weights, "optimizer state": scenario.most_optimizer}.items():
        share = found.steps[-1].held.get(kind)
        if limit < 1 and share is not None:
            yield Finding("memory", share, limit, f"One device holds {share:.0%} of the {kind}.")


def saved_weights(run: Run, found: Observation) -> Finding:
    """Plain transformers or PEFT must load, from the subject's files, the weights that it last reported."""

    def wrong(text: str) -> Finding:
        return Finding("saved", None, None, text)

    folder = Path(found.output_dir)
    if not (folder / ("adapter_config.json" if run.model.lora else "config.json")).exists():
        return wrong(f"No {'adapter' if run.model.lora else 'model'} was saved in job.output_dir.")
    try:
        if run.model.lora:
            base = AutoModelForCausalLM.from_pretrained(saved_model(run.plainly().model)[0])
            model = PeftModel.from_pretrained(base, folder, torch_device="cpu")
            known = get_peft_model_state_dict(model, save_embedding_layers=True)
            unknown = set(load_peft_weights(str(folder), device="cpu")) - set(known)
        else:
            model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
            unknown = set(loading["unexpected_keys"])
    except (RuntimeError, KeyError, ValueError, OSError) as error:
        return wrong(f"What was saved does not load: {type(error).__name__}: {error}")
    if unknown:
        return wrong(f"{len(unknown)} saved names are not the model's own, such as {min(unknown)}.")
    trained = found.start | found.steps[-1].weights
    for name, weight in copies(dict(model.named_parameters())).items():
        if not torch.equal(weight, trained[name]):
            return wrong(f"The saved {name} is not the trained one.")
    return Finding("saved", 0, 0, "")
