"""The options of a run with vLLM: which go together, and when they no longer suit the run."""

import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import IPv6Address
from typing import Any, TypeGuard
from urllib.parse import urlsplit

from ..options import GRPOOptions, Options, is_grpo

COMMAND = (
    "CUDA_VISIBLE_DEVICES=1 VLLM_SERVER_DEV_MODE=1 VLLM_ALLOW_RUNTIME_LORA_UPDATING=True "
    "vllm serve MODEL --host 127.0.0.1 --enable-lora --logprobs-mode processed_logprobs --api-server-count 1"
)
MOST_MODIFIED, LEAST_EFFECTIVE, LEAST_MEAN_RATIO = 0.5, 0.2, 0.2


def check_vllm_options(config: Options) -> None:
    check_clip_range(config)
    if not config.use_vllm:
        for name in ("vllm_server_base_url", "vllm_sync_dir", "vllm_overlap"):
            if getattr(config, name, None):
                raise ValueError(f"{name} has no effect without use_vllm=True. Set both, or neither.")
        return
    server_url(config)
    check_correction(config)
    if getattr(config, "vllm_overlap", False) and not is_corrected(config):
        raise ValueError(
            "vllm_overlap samples from the policy before the latest, so it needs GRPO with "
            "vllm_importance_sampling_correction=True."
        )
    if not 0.01 <= config.temperature <= 2:
        raise ValueError(f"temperature={config.temperature} is not supported by vLLM: set it from 0.01 to 2.")


def check_clip_range(config: Options) -> None:
    if not is_grpo(config):
        return
    lowest, highest = config.vllm_importance_sampling_clip_min, config.vllm_importance_sampling_clip_max
    if lowest is not None and highest is not None and lowest >= highest:
        raise ValueError(f"vllm_importance_sampling_clip_min={lowest} must be under the clip_max, {highest}.")


def is_corrected(config: Options) -> TypeGuard[GRPOOptions]:
    return is_grpo(config) and config.vllm_importance_sampling_correction


def check_correction(config: Options) -> None:
    if not is_corrected(config):
        return
    mode = config.vllm_importance_sampling_mode
    if config.loss_type == "vespo" and mode.startswith("sequence"):
        raise ValueError(
            f"loss_type='vespo' weighs whole completions itself, so vllm_importance_sampling_mode={mode!r} is not "
            "supported. Set it to 'token_truncate' or 'token_mask'."
        )
    lowest, highest = config.vllm_importance_sampling_clip_min, config.vllm_importance_sampling_clip_max
    if mode.endswith("truncate") and lowest is None and highest is None:
        raise ValueError(f"The mode {mode!r} needs vllm_importance_sampling_clip_min or clip_max.")
    if mode.endswith("mask") and not (lowest or 0) <= 1 <= (highest or 1):
        raise ValueError(
            f"vllm_importance_sampling_clip_min={lowest} and clip_max={highest} would mask all that an exact sampler "
            "gives. They bound the ratio itself, so put 1 between them."
        )


def server_url(config: Options) -> str:
    """No error repeats the URL, as it may hold a password."""
    url = config.vllm_server_base_url
    url = url_from_host(config.vllm_server_host, config.vllm_server_port) if url is None else url
    try:
        parts = urlsplit(url.strip())
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except (AttributeError, ValueError):
        is_sound = False
    if not is_sound:
        raise ValueError("vllm_server_base_url must be an address such as 'http://127.0.0.1:8000'.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError(
            "vllm_server_base_url may hold no password or query, as the config is logged. Put a key in VLLM_API_KEY."
        )
    return parts.geturl().rstrip("/").removesuffix("/v1")


def url_from_host(host: Any, port: int) -> str:
    if port > 65535:
        raise ValueError(f"vllm_server_port={port} must be at most 65535.")
    if isinstance(host, str):
        with suppress(ValueError):
            return f"http://[{IPv6Address(host.strip('[]'))}]:{port}"
        if re.fullmatch(r"[\w.-]+", host):
            return f"http://{host}:{port}"
    raise ValueError("vllm_server_host must be a bare name or address. Give a URL as vllm_server_base_url.")


def warn_of_extremes(metrics: Mapping[str, float]) -> None:
    """The texts hold no figures, so that Python shows each of them once."""
    signs = {
        "over half of the importance ratios are masked or truncated": (
            metrics.get("sampling/frac_modified_importance_sampling_ratio", 0) > MOST_MODIFIED
        ),
        "the effective sample size is under a fifth of the batch": (
            metrics.get("sampling/effective_sample_size", 1) < LEAST_EFFECTIVE
        ),
        "the mean importance ratio is under 0.2, which shrinks the gradient": (
            metrics.get("sampling/importance_sampling_ratio/mean", 1) < LEAST_MEAN_RATIO
        ),
    }
    for sign in (sign for sign, is_seen in signs.items() if is_seen):
        warnings.warn(
            f"The sampler and the trainer are far apart: {sign}. See sampling/* in the log. A token_* "
            "vllm_importance_sampling_mode, or a finer dtype on both sides, loses less of a long completion. "
            "If the gap is large on single tokens, the server may apply a top_k of its own.",
            stacklevel=2,
        )
