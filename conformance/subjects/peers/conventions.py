"""The conventions of trainers that can be recorded as well as checked. A real run must import no shims."""

from typing import Any

KL_CLAMPS = {"kl_log_ratio_clamp": 20.0, "kl_clamp": 10.0}
SWIFT: dict[str, Any] = {**KL_CLAMPS, "decay_by_name": True, "metrics_by_micro_batch": True, "unscored_as_zero": True}
UNSLOTH: dict[str, Any] = {**KL_CLAMPS, "kl_clamp_after_ratio": True, "reference_without_adapter": True}
