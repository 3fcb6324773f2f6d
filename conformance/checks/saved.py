"""Checking the model or adapter that a subject saved."""

from pathlib import Path

import torch
from peft import PeftModel
from peft.utils import get_peft_model_state_dict, load_peft_weights
from transformers import AutoModelForCausalLM

from scenarios.kinds import Run

from ..api.results import Finding
from ..api.tensors import copies
from ..fixtures.models import saved_model
from ..fixtures.observation import Observation


def saved_weights(run: Run, found: Observation, in_bf16: bool = False) -> Finding:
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
        return wrong(f"{len(unknown)} saved names are not among the model's, such as {min(unknown)}.")
    trained = found.start | found.steps[-1].weights
    for name, weight in copies(dict(model.named_parameters())).items():
        dtype = torch.bfloat16 if in_bf16 else weight.dtype
        if not torch.equal(weight.to(dtype), trained[name].to(dtype)):
            return wrong(f"The saved {name} is not the trained one.")
    return Finding("saved", 0, 0, "")
