"""The stand-in's operators: each runs the CPU's kernel on the same memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.library import Library, fallthrough_kernel

from grpo_runtime.devices import compiles_only, reads_on_the_host

from ..private.python_backend import (
    base_name,
    operator_named,
    operators_with_cpu_kernels,
    with_cpu_kernel,
    without_autocast,
    written_arguments,
)
from ..trainium.operators import falls_back
from .counts import COUNTS
from .memory import DEVICE, on_device, on_host, point_at

LIBRARIES = [Library("aten", "IMPL"), Library("_", "IMPL")]  # A kernel lasts as long as its library.
# PyTorch composes these of others, but for a device that is not its own it expects a kernel.
ALSO_NEEDED = ("convolution", "convolution_backward", "_grouped_mm")
TAKE_HOST_INDICES = ("aten::index", "aten::_index_put_impl_")
ALLOCATE = ("aten::empty", "aten::empty_strided")
IN_LOWER_PRECISION = (
    *("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "conv1d", "convolution"),
    "scaled_dot_product_attention",
)


def register() -> None:
    aten, every_operator = LIBRARIES
    for operator in {*operators_with_cpu_kernels(), *map(operator_named, ALSO_NEEDED)}:
        only_reshapes = operator.is_view or base_name(operator) == "aten::set_"
        kernel = with_cpu_kernel(operator) if only_reshapes else on_the_cpu(operator)
        aten.impl(operator, kernel, "PrivateUse1")
    aten.impl("_copy_from", copy_from, "PrivateUse1")
    aten.impl("scaled_dot_product_attention", attention, "AutogradPrivateUse1")
    every_operator.fallback(fallthrough_kernel, "AutocastPrivateUse1")
    for name in IN_LOWER_PRECISION:
        aten.impl(name, partial(autocast, operator_named(name)), "AutocastPrivateUse1")


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    return type(value)([mapped(function, each) for each in value]) if type(value) in (list, tuple) else function(value)


def on_the_cpu(operator: Any) -> Callable[..., Any]:
    name, written = base_name(operator), written_arguments(operator)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        originals: dict[Tensor, Tensor] = {}

        def lowered(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return torch.device("cpu") if isinstance(value, torch.device) else value
            if value.device == DEVICE:
                originals[host := on_host(value)] = value
                return host
            if value.ndim and not (
                name in TAKE_HOST_INDICES and value is not args[0] and not value.is_floating_point()
            ):
                raise RuntimeError(f"Expected all tensors of {name} to be on one device, but got neuron and cpu.")
            return value

        def raised(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if value.dtype == torch.float64:
                value.copy_(value.float())
            if (original := originals.get(value)) is None:
                return on_device(value)
            if original.shape != value.shape:  # As an `out` is resized
                point_at(original, value)
            return original

        if any(isinstance(args[n], Tensor) and args[n].device != DEVICE for n, _ in written if n < len(args)):
            raise RuntimeError(f"{name} cannot write to a tensor on cpu from one on neuron.")
        if falls_back(name, args):
            COUNTS.fallbacks[name] += 1
        host_args, host_kwargs = mapped(lowered, args), {key: mapped(lowered, each) for key, each in kwargs.items()}
        if name == "aten::_fused_adamw_":  # TorchNeuron takes these two, and ignores them.
            host_kwargs |= {"grad_scale": None, "found_inf": None}
        if name == "aten::histc":  # The CPU's takes no integers.
            host_args = (host_args[0].float(), *host_args[1:])
        with without_autocast():
            result = operator(*host_args, **host_kwargs)
        if reads_on_the_host(operator, args):
            COUNTS.note_read()
        elif name not in ALLOCATE:
            COUNTS.operations += 1
        for index, key in written if result is None else ():
            mapped(raised, host_kwargs.get(key, host_args[index : index + 1]))
        return mapped(raised, result)

    return kernel


def copy_from(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    if target.device != DEVICE:
        COUNTS.note_read()
        if compiles_only():  # Nothing has run, so a result may be anything.
            return target.fill_(torch.nan if target.is_floating_point() else 101)
        return target.copy_(on_host(source))
    values = on_host(source) if source.device == DEVICE else source
    if source.device == DEVICE:
        COUNTS.operations += 1
        if source.dtype != target.dtype == torch.float64:
            COUNTS.fallbacks["aten::_to_copy"] += 1
    on_host(target).copy_(values.float() if values.dtype == torch.float64 else values)
    return target


def attention(*args: Any, **kwargs: Any) -> Tensor:
    if falls_back(name := "aten::scaled_dot_product_attention", args):
        COUNTS.fallbacks[name] += 1
    return torch.ops.aten.scaled_dot_product_attention.default.decompose(*args, **kwargs)


def autocast(operator: Any, *args: Any, **kwargs: Any) -> Any:
    def cast(value: Any) -> Any:
        is_eligible = isinstance(value, Tensor) and value.device == DEVICE and value.is_floating_point()
        return value.to(dtype) if is_eligible and value.dtype != torch.float64 else value

    dtype = torch.get_autocast_dtype(DEVICE.type)
    with without_autocast():
        return operator(*mapped(cast, args), **{key: cast(each) for key, each in kwargs.items()})
