"""Modules that stand in for libraries which need a GPU or a cluster."""

import asyncio
import inspect
import sys
from collections.abc import Generator
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

from ...api.settings import Settings

# For a list of what is replaced
NO_GPU = {"the GPU": "the CPU"} if Settings.current().device == "cpu" else {}


class Blank(ModuleType):
    """Any name can be imported from it, as a class that only keeps its keyword arguments."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, type(name, (SimpleNamespace,), {}))
        return getattr(self, name)


@dataclass
class BlankPackage(MetaPathFinder, Loader):
    name: str

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] == self.name else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return Blank(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """There is nothing to run."""


def stand_in(package: str, *submodules: str, **attributes: Any) -> None:
    """Any module of the package can then be imported. `submodules` are those that are reached without an import."""
    sys.meta_path.insert(0, BlankPackage(package))
    vars(import_module(package)).update(attributes)
    for name in submodules:
        import_module(f"{package}.{name}")


def hide(*modules: str) -> None:
    """Importing one of these then fails, so that a trainer takes its way for a machine that lacks it."""
    sys.modules.update(dict.fromkeys(modules))  # type: ignore[arg-type]


@cache
def event_loop() -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


class ObjectRef:
    """The result of a call. It is a task only if one actor has called another."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __await__(self) -> Generator[Any, None, Any]:
        return (yield from self.value) if isinstance(self.value, asyncio.Future) else self.value

    def __class_getitem__(cls, _: Any) -> type:
        return cls


def get(refs: Any, **_: Any) -> Any:
    return [get(each) for each in refs] if isinstance(refs, list) else refs.value


def call(function: Any, *args: Any, **kwargs: Any) -> ObjectRef:
    if event_loop().is_running():  # Calls then overlap, and Ray would have given each its own copy.
        args = deepcopy(args)
    result = function(*(each.value if isinstance(each, ObjectRef) else each for each in args), **kwargs)
    if not inspect.iscoroutine(result):
        return ObjectRef(result)
    task = event_loop().create_task(result)
    if event_loop().is_running():
        return ObjectRef(task)
    while tasks := asyncio.all_tasks(event_loop()):  # With those that it left running
        event_loop().run_until_complete(asyncio.wait(tasks))
    return ObjectRef(task.result())


class ActorHandle:
    def __init__(self, actor: object) -> None:
        self.actor = actor

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return SimpleNamespace(remote=lambda *args, **kwargs: call(getattr(self.actor, name), *args, **kwargs))


class Remote:
    def __init__(self, wrapped: Any) -> None:
        self.__ray_actor_class__ = self.wrapped = wrapped

    def options(self, **_: Any) -> "Remote":
        return self

    def remote(self, *args: Any, **kwargs: Any) -> Any:
        if not inspect.isclass(self.wrapped):
            return call(self.wrapped, *args, **kwargs)
        asyncio.set_event_loop(event_loop())  # An actor may keep the loop that it finds.
        return ActorHandle(self.wrapped(*args, **kwargs))


def run_ray_in_process() -> None:
    """Ray itself is never imported, as nearly any call starts a cluster, which asks cloud addresses where it is."""
    if "ray" in sys.modules and not isinstance(sys.modules["ray"], Blank):
        raise ImportError("Ray was imported before the suite could replace it.")
    stand_in(
        "ray",
        *("actor", "util.scheduling_strategies"),
        __version__="0",
        remote=lambda wrapped=None, **_: Remote(wrapped) if wrapped else Remote,
        method=lambda **_: lambda function: function,
        get=get,
        put=ObjectRef,
        wait=lambda refs, num_returns=1, **_: (refs[:num_returns], refs[num_returns:]),
        is_initialized=lambda: True,
        nodes=lambda: [{"NodeID": "local", "Alive": True, "Resources": {"CPU": 1}}],
        ObjectRef=ObjectRef,
    )
