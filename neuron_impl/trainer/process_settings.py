"""The options that set something for the whole process, as they do in transformers."""

import warnings

import torch
import transformers
from transformers.utils import enable_tf32, is_torch_tf32_available

from ..options import NeuronOptions


def apply_to_process(config: NeuronOptions, device: torch.device) -> None:
    if config.log_level != "passive":
        transformers.logging.set_verbosity(config.get_process_log_level())
    has_tf32 = device.type == "cuda" and is_torch_tf32_available()
    if config.tf32 is not None and has_tf32:
        enable_tf32(config.tf32)
    elif config.tf32:
        warnings.warn("tf32=True has no effect, as only an NVIDIA GPU since Ampere has TF32.", stacklevel=3)
    (transformers.enable_full_determinism if config.full_determinism else transformers.set_seed)(config.seed)
