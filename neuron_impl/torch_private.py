"""Every private name of torch's, or of TorchNeuron's, that this package uses. Check these first in a new release."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.fx import GraphModule, Node
from torch.nn import Module
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = [
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensorMode",
    "TorchDispatchMode",
    "TreeSpec",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

# Modules

MODULE_STORES = ("_parameters", "_buffers", "_modules")


def submodules_of(module: Module) -> dict[str, Any]:
    """The live dict. Writing to it goes round `__setattr__`, which wrappers forward to what they wrap."""
    return module._modules


def parameters_of(module: Module) -> dict[str, Any]:
    """The live dict, which also takes a tensor that is no `Parameter`."""
    return module._parameters


def buffers_of(module: Module) -> dict[str, Any]:
    return module._buffers


def with_submodule(module: Module, name: str, child: Module) -> Module:
    """A shallow copy that shares everything but that child."""
    view = copy(module)
    view._modules = {**module._modules, name: child}
    return view


def unshare_forward_hooks(module: Module) -> None:
    """Hooks that are added from now on do not reach the shallow copies of `module`."""
    for name in ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks"):
        setattr(module, name, copy(getattr(module, name)))


def has_forward_hooks(model: Module) -> bool:
    on_every_module = torch.nn.modules.module._global_forward_hooks, torch.nn.modules.module._global_forward_pre_hooks
    return any(on_every_module) or any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


def has_hooks(module: Module) -> bool:
    """Of any kind, on that module itself or on every module."""
    kinds = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
    return any(getattr(module, f"_{kind}") or getattr(torch.nn.modules.module, f"_global_{kind}") for kind in kinds)


def convert_tensors(module: Module, convert: Callable[[Tensor], Tensor]) -> None:
    """As `module.to(...)` does, so FSDP2 hears of it."""
    module._apply(convert)


# Tensors and operators


class TensorWithoutData(Tensor):
    """A subclass says what an operator does with it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: Any, strides: Any, offset: int, dtype: torch.dtype, device: torch.device) -> Self:
        return Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=device)

    def change_geometry(self, shape: Any, strides: Any, offset: int) -> None:
        with no_dispatch(), torch._C._PreserveDispatchKeyGuard():
            torch._C._set_meta_in_tls_dispatch_include(True)
            self.as_strided_(shape, strides, offset)


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def gradient_hooks_of(tensor: Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def write_count(tensor: Tensor) -> int:
    return tensor._version


def is_functionalized(tensor: Tensor) -> bool:
    return torch._is_functional_tensor(tensor)


def scaled_copies(tensors: list[Tensor], factor: Tensor) -> list[Tensor]:
    return list(torch._foreach_mul(tensors, factor))


def is_mutating(operator: Any) -> bool:
    return operator._schema.is_mutable


def out_of_place(operator: Any) -> Any:
    return getattr(torch.ops.aten, operator.overloadpacket.__name__.removesuffix("_"))


def written_arguments(node: Node) -> list[Node]:
    """Those that the node's operator changes in place."""
    declared = node.target._schema.arguments if isinstance(node.target, torch._ops.OpOverload) else []
    given = dict(zip((each.name for each in declared), node.args, strict=False)) | dict(node.kwargs)
    written = [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
    return [each for each in tree_leaves(written) if isinstance(each, Node)]


def shares_memory(operator: Any) -> bool:
    """Whether it gives views of its first argument."""
    return getattr(operator, "is_view", False) or operator is torch.ops.aten._unsafe_view.default


def is_conversion(operator: Any) -> bool:
    return operator is torch.ops.aten._to_copy.default


def onednn_linear(inputs_xI: Tensor, weight_OI: Tensor, bias_O: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs_xI, weight_OI, bias_O, "none", [], "")


def packed_for_onednn(weight_OI: Tensor) -> Tensor:
    """In the blocks that its kernels read, which it would otherwise make at every product."""
    return torch.ops.mkldnn._reorder_linear_weight(weight_OI)


# torch.distributed


def functional_collective(name: str, *args: Any) -> Tensor:
    """One of the collectives that torch.compile can trace."""
    operators = torch.ops._c10d_functional
    return operators.wait_tensor(getattr(operators, name)(*args))


# TorchNeuron


def is_in_neuron_compile_only() -> bool:
    """Inside `torch_neuronx.compiler.compile_only()`, which has no public way to ask."""
    extension = getattr(sys.modules.get("torch_neuronx"), "_C", None)
    return getattr(extension, "_is_compile_only", bool)()


# torch.compile. Dynamo and inductor take seconds to import, so each is imported where it is needed.


@contextmanager
def attribute_set_to(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def as_if_compiling() -> AbstractContextManager[None]:
    """transformers then skips its shortcuts that read a tensor. The flag behind this function varies by release."""
    return attribute_set_to(torch.compiler, "is_compiling", lambda: True)


def is_known_compiler(name: str) -> bool:
    try:
        torch._dynamo.lookup_backend(name)
    except torch._dynamo.exc.InvalidBackend:
        return False
    return True


def inductor_cpp_compiler() -> str:
    """Raises RuntimeError if none works."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    return get_cpp_compiler()


def inductor_tiling_wrapped(wrapper: Callable[..., tuple[Any, ...]]) -> AbstractContextManager[None]:
    """`wrapper` takes inductor's choice of the loops to vectorise on a CPU, and the loops' sizes."""
    from torch._inductor.codegen.cpp import TilingSelect

    select = TilingSelect.select_tiling
    return attribute_set_to(
        TilingSelect, "select_tiling", lambda self, functions, sizes: wrapper(select(self, functions, sizes), sizes)
    )


def inductor_kernel_builder() -> Callable[[list[str], str], Callable[[], Callable[..., None]]]:
    """It takes the types of a C++ function's arguments, and its source. It gives what waits for the function."""
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    return partial(CppPythonBindingsCodeCache.load_pybinding_async, submit_fn=AsyncCompile.submit)


def inductor_kernels_wrapped(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """`wrapper` takes what would build a C++ kernel, its arguments' types and its source. It gives the kernel."""
    from torch._inductor.async_compile import AsyncCompile

    build = AsyncCompile.cpp_pybinding
    return attribute_set_to(
        AsyncCompile, "cpp_pybinding", lambda self, *kernel: wrapper(partial(build, self, *kernel), *kernel)
    )


def compiled_by_inductor(module: GraphModule, examples: list[Any], options: dict[str, Any]) -> Callable[..., Any]:
    inductor: Callable[..., Any] = torch._dynamo.lookup_backend("inductor")
    return inductor(module, examples, config_patches=options)
