"""What a back end offers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import torch

Program = Callable[..., Any]
T = TypeVar("T")
Repeat = Callable[[Callable[[Any, Any], Any], Any, Any], Iterator[Any]]  # As `repeated`


class NotStaticError(ValueError):
    """A function reads a tensor on the host, or uses an operator that the device lacks."""


class Backend(Protocol):
    name: str
    device: torch.device
    hardware: str  # CPU, CUDA, NEURON and so on
    device_name: str  # For people
    has_interconnect: bool  # Whether its devices exchange tensors by themselves, and not by the host
    takes_any_shape: bool  # Whether a new shape costs nothing, so that no padding is needed
    on_compile: Callable[[str, str], None]  # Called with a program's name, and the cause if it was compiled before

    def follow(self, model: torch.nn.Module) -> None:
        """Have programs run `model` as it now stands. Call it whenever a user's code may have changed the model."""

    def program(self, function: Program, donate: Sequence[int] = ()) -> Program:
        """Make a program of `function`, which takes and gives pytrees of device tensors and changes none of them.

        It may also run the model that is followed, unless it is given weights of that. The arguments at the positions
        in `donate` are donated to a call.
        """

    def probe_program(self, function: Program) -> Program:
        """One that runs once, to check the model on the device."""

    def replaying(self, model: torch.nn.Module) -> AbstractContextManager[Repeat]:
        """Gives a way to apply a program of `model` over and over. A result is valid until the next is taken."""

    def forget_graph(self) -> None:
        """Let go of the tensors that `replaying` has captured."""

    def check_static(self, function: Callable[[], Any]) -> None:
        """Raise NotStaticError unless `function` can be a program. Compiles nothing if it can."""

    def upload(self, tree: Any) -> Any:
        """Copy a pytree of tensors to the device."""

    def download(self, tree: Any) -> Any:
        """Copy a pytree of tensors to the host, in one read."""

    def zeros(self, shape: Sequence[int]) -> torch.Tensor:
        """In fp32, on the device."""

    def free_bytes(self) -> int | None:
        """Of the device's memory, if it tells."""

    def wait(self) -> None:
        """Until the device is idle."""


def repeated(step: Callable[[T, Any], T], carry: T, fixed: Any) -> Iterator[T]:
    while True:
        carry = step(carry, fixed)
        yield carry
