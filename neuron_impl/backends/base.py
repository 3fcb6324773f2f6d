"""What a back end offers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import torch

Program = Callable[..., Any]
T = TypeVar("T")


class NotStaticError(ValueError):
    """A function reads a tensor on the host, or uses an operator that the device lacks."""


class Backend(Protocol):
    name: str
    device: torch.device
    hardware: str  # CPU, CUDA, NEURON and so on
    device_name: str  # For people
    has_interconnect: bool  # Whether its devices exchange tensors by themselves, and not by the host
    on_compile: Callable[[str, str], None]  # Called with a program's name, and the cause if it was compiled before

    def follow(self, model: torch.nn.Module) -> None:
        """Have programs run `model` as it now stands. Call it whenever a user's code may have changed the model."""

    def program(self, function: Program, donate: Sequence[int] = ()) -> Program:
        """Make a program of `function`, which takes and gives pytrees of device tensors and changes none of them.

        It may also run the model that is followed. The arguments at the positions in `donate` are donated to a call.
        """

    def repeated(self, step: Callable[[T], T], carry: T, model: torch.nn.Module) -> Iterator[T]:
        """Apply `step`, which calls a program of `model`, over and over. A result is valid until the next is taken."""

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


def repeated(step: Callable[[T], T], carry: T) -> Iterator[T]:
    while True:
        carry = step(carry)
        yield carry
