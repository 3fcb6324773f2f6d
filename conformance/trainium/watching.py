"""Watching a block of torch-xla code: its compiles, its fallbacks to the host, and the rules that its graphs break."""

import atexit
import inspect
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from ..api.settings import Settings
from ..private.xla import ir_debug, set_op_name_prefix
from .compiler import compiler_violations, has_compiler
from .counters import compile_count, fallback_counts, read_count
from .hlo import Graph
from .recompiles import cause_of
from .rules import Violation, violations
from .sizes import CORE_BYTES, described

TOO_LATE = (
    "XLA has compiled a graph in this process already, and reads its flags only once. "
    "Call conformance.trainium.enable() before any other XLA code."
)


@dataclass
class Watch:
    """It is filled in when the block ends."""

    target: str
    graphs: list[Graph] = field(default_factory=list)
    fallbacks: dict[str, int] = field(default_factory=dict)  # Operators that ran on the host, and how often
    reads: int = 0
    violations: list[Violation] = field(default_factory=list)

    @property
    def compiles(self) -> int:
        return len(self.graphs)

    @property
    def recompiles(self) -> list[str]:
        """A sentence for each graph that repeats an earlier one, with what changed."""
        return list(filter(None, (cause_of(graph, self.graphs[:index]) for index, graph in enumerate(self.graphs))))

    def check(self, most_compiles: int | None = None, allow: tuple[str, ...] = ()) -> None:
        """Raise AssertionError for any fallback or violation whose operator or code is not in `allow`."""
        found = [*self.fallbacks, *(each.code for each in self.violations)]
        if set(found) - set(allow) or (most_compiles is not None and self.compiles > most_compiles):
            raise AssertionError(str(self))

    def __str__(self) -> str:
        fallbacks = ", ".join(f"{name} ({count})" for name, count in self.fallbacks.items()) or "none"
        lines = [f"{self.compiles} compiles, {self.reads} reads of the device; fallbacks to the host: {fallbacks}."]
        lines += [described(graph, self.target) for graph in self.graphs]
        return "\n".join([*lines, *self.recompiles, *map(str, self.violations)])


@cache
def enable() -> Path:
    """Have XLA write out each graph that it compiles from now on, to the folder that this gives."""
    if "torch_xla" in sys.modules and compile_count():
        raise RuntimeError(TOO_LATE)
    if os.environ.setdefault("PJRT_DEVICE", "CPU") != "CPU":
        raise RuntimeError("Graphs are watched on XLA's CPU device. Set PJRT_DEVICE=CPU.")
    folder = Path(tempfile.mkdtemp(prefix="xla-graphs-", dir=Settings.current().scratch))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    flags = f"--xla_dump_to={folder} --xla_dump_hlo_as_text --xla_dump_hlo_as_proto --xla_dump_hlo_pass_re=spmd-part"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}".strip()
    return folder


@contextmanager
def watch_xla(target: str = "trn1", compile_for_neuron: bool | None = None) -> Iterator[Watch]:
    """Work that is still pending at the end of the block is run then. By default neuronx-cc is used if it is there."""
    if target not in CORE_BYTES:
        raise ValueError(f"target must be {' or '.join(CORE_BYTES)}, not {target!r}.")
    if compile_for_neuron and not has_compiler():
        raise FileNotFoundError("compile_for_neuron=True needs neuronx-cc, which is not on the PATH.")
    folder, watch = enable(), Watch(target)
    import torch_xla

    torch_xla.sync(wait=True)
    earlier, compiles, reads, counts = dumps_in(folder), compile_count(), read_count(), fallback_counts()
    with lines_recorded():
        yield watch
        torch_xla.sync(wait=True)
    new = [path for path in dumps_in(folder) if path not in earlier]
    if compile_count() > compiles and not new:
        raise RuntimeError(TOO_LATE)
    watch.graphs = [read_graph(path, f"graph {number}") for number, path in enumerate(new, 1)]
    watch.reads = read_count() - reads
    watch.fallbacks = dict(Counter(fallback_counts()) - Counter(counts))
    found = [each for graph in watch.graphs for each in violations(graph)]
    if has_compiler() if compile_for_neuron is None else compile_for_neuron:
        found += [each for graph in watch.graphs for each in compiler_violations(graph, target)]
    watch.violations = list(dict.fromkeys(found))


def dumps_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.before_optimizations.txt"), key=lambda path: int(path.name.split(".")[0][7:]))


def read_graph(path: Path, name: str) -> Graph:
    """Under SPMD, the graph that one device runs, with its collectives."""
    module = path.name.partition(".")[0]
    path = min(path.parent.glob(f"{module}.*after_spmd-partitioning*.txt"), default=path)
    return Graph(path.read_text(), name, first_field(path.with_suffix(".hlo.pb").read_bytes()))


def first_field(message: bytes) -> bytes:
    """XLA writes an HloProto, whose first field is the module. A field is a tag, a length in base 128, and bytes."""
    end = next(place for place in range(1, 11) if message[place] < 128)
    length = sum((byte & 127) << 7 * place for place, byte in enumerate(message[1 : end + 1]))
    return message[end + 1 : end + 1 + length]


@contextmanager
def lines_recorded() -> Iterator[None]:
    """torch-xla notes the innermost Python line of an operation, often torch's own. This adds the caller's."""
    import torch
    import torch_xla

    libraries = tuple(f"{Path(str(module.__file__)).parent}{os.sep}" for module in (torch, torch_xla))

    class Naming(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            frame: Any = inspect.currentframe()
            frame = frame.f_back
            while frame.f_back and frame.f_code.co_filename.startswith(libraries):
                frame = frame.f_back
            for each in result if isinstance(result, tuple) else (result,):
                if (
                    isinstance(each, torch.Tensor)
                    and each.device.type == "xla"
                    and not any(each is given for given in args)
                ):
                    set_op_name_prefix(each, f"<<{frame.f_code.co_filename}:{frame.f_lineno}>>")
            return result

    with ir_debug(), Naming():
        yield
