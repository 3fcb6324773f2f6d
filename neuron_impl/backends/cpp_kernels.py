"""Building inductor's C++ kernels together. One alone takes the compiler about 2 s, and each more in its file 0.1 s."""

import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch

from ..torch_private import inductor_kernel_builder, inductor_kernels_wrapped

# One that has helpers of its own, as a tuned matrix product does, is left to inductor.
PLAIN_KERNEL = re.compile(r'\s*(#include [<"]\S+[>"])\s*extern "C"\s+void\s+kernel(\(.*)', re.DOTALL)
LEAST_KERNELS_IN_A_FILE = 16  # Fewer would not repay a second process.
UNUSED = torch.empty(0, device="cpu")


@dataclass
class Kernel:
    """The first call waits until it is built."""

    argument_types: list[str]
    include: str
    definition: str  # From its arguments on
    wait: Callable[[], Callable[..., None]] = field(init=False)
    built: Callable[..., None] | None = None

    def __call__(self, *tensors: Any) -> None:
        self.built = self.built or self.wait()
        self.built(*tensors)


@cache
def toolchain() -> Future[Any]:
    """Inductor first tries the compiler's instruction sets, and precompiles a header. Loading goes on meanwhile."""
    return ThreadPoolExecutor(1).submit(inductor_kernel_builder(), [], 'extern "C" void kernel() {}')


@contextmanager
def kernels_built_together() -> Iterator[None]:
    """Those that inductor makes inside this are built in the background after it."""
    kernels: list[Kernel] = []

    def gather(build_alone: Callable[[], Any], argument_types: list[str], source: str) -> Any:
        if not ((match := PLAIN_KERNEL.fullmatch(source)) and all(each.endswith("*") for each in argument_types)):
            return build_alone()
        kernels.append(Kernel(argument_types, match[1], match[2]))
        return kernels[-1]

    toolchain().result()
    try:
        with inductor_kernels_wrapped(gather):
            yield
    finally:
        files = min(max(len(kernels) // LEAST_KERNELS_IN_A_FILE, 1), os.cpu_count() or 1, len(kernels))
        for start in range(files):
            build(kernels[start::files])


def build(kernels: list[Kernel]) -> None:
    """As one function, whose first argument chooses the kernel. Each kernel takes the last of the others."""
    most = max(len(kernel.argument_types) for kernel in kernels)
    lines, cases = list(dict.fromkeys(kernel.include for kernel in kernels)), []
    for number, kernel in enumerate(kernels):
        arguments = enumerate(kernel.argument_types, most - len(kernel.argument_types))
        lines.append(f"static __attribute__((noinline)) void kernel_{number}{kernel.definition}")
        cases.append(f"case {number}: return kernel_{number}({', '.join(f'({kind})p{n}' for n, kind in arguments)});")
    parameters = "".join(f", void* p{n}" for n in range(most))
    lines += [f'extern "C" void kernel(int64_t number{parameters}) {{ switch (number) {{', *cases, "} }"]
    wait = inductor_kernel_builder()(["int64_t", *["void*"] * most], "\n".join(lines))

    def bound(number: int, unused: int) -> Callable[..., None]:
        return partial(wait(), number, *[UNUSED] * unused)

    for number, kernel in enumerate(kernels):
        kernel.wait = partial(bound, number, most - len(kernel.argument_types))
