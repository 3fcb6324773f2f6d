"""torch-xla's counts of compiles, device reads and CPU fallbacks, since the process began."""

from typing import Any


def metric(name: str) -> tuple[int, Any, Any]:
    """Its count, its total and its latest samples."""
    from torch_xla.debug import metrics

    return metrics.metric_data(name) or (0, 0, ())


def compile_count() -> int:
    return metric("CompileTime")[0]


def compile_seconds() -> list[float]:
    return [round(nanoseconds / 1e9, 2) for _, nanoseconds in metric("CompileTime")[2]]


def read_count() -> int:
    return metric("TransferFromDeviceTime")[0]


def fallback_counts() -> dict[str, int]:
    """By operator. `.item()` is counted as one too, and is already among the reads."""
    from torch_xla.debug import metrics

    names = [name for name in metrics.counter_names() if name.startswith("aten::") and "_local_scalar" not in name]
    return {name: metrics.counter_value(name) for name in names}
