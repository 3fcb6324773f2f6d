"""Finding a subject by name. Nothing heavy is imported until the environment is set for it."""

import inspect
import os
import sys
import sysconfig
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import stand_in
from ..api.declaration import FUNCTIONS
from ..api.importing import import_file
from ..api.job import Subject
from ..api.results import CannotRun, Crash
from ..api.settings import STAND_IN, Settings
from ..api.versions import TITLES, installed_version
from ..trainium.machine import find_devices
from .peers.finding import PEERS, peer_among, peer_in_source, subject_class
from .xla_probe import may_be_on_xla

BUILT_IN = ("reference", "xla", "compile", "eager", "trainium", "trl", "reference-xla", "trl-xla", *PEERS)
ON_XLA = ("xla", "reference-xla", "trl-xla")
QUICK_CODE = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
)
ABOUT_TUNING = ("invariance/small-rows", "invariance/no-checkpointing", "sampling/small-waves")
# The built-in subjects may leave out these scenarios, and no others.
NOT_APPLICABLE = {
    "reference": ["graphs/*", "trainium/*", "sharding/zero1", "sync/overlap*", *ABOUT_TUNING],
    "eager": ["graphs/*", "trainium/*"],
    "compile": ["trainium/*"],
    "xla": [],
    # There the compiler itself sees every graph. It tells no working memory.
    "trainium": ["trainium/rules*", "trainium/ahead-of-time*", "offload/bytes"],
}
# And these, by subject and by --device, where that is TorchNeuron's or its stand-in
NOT_APPLICABLE_ON_NEURON = {
    ("eager", STAND_IN): ["trainium/ahead-of-time*"],
    ("compile", STAND_IN): [],
    **{(name, "neuron"): ["trainium/ahead-of-time*", "offload/bytes"] for name in ("eager", "compile")},
}


@cache
def load_subject(name: str) -> Subject:
    if name not in BUILT_IN and ":" not in name:
        raise CannotRun(f"There is no subject {name!r}. Give {', '.join(BUILT_IN)}, file.py:Name or module:Name.")
    if (device := Settings.current().device) != "cpu":
        prepare_accelerator(name, device)
    elif name in BUILT_IN:
        # torch would open a GPU that it sees, in every worker, and fail if it is full.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif "PJRT_DEVICE" in os.environ and "USE_TORCH_XLA" not in os.environ:  # It may be set for other work.
        os.environ["USE_TORCH_XLA"] = "1" if may_be_on_xla(name) else "0"
    if name == "trainium":
        os.environ["USE_TORCH_XLA"] = "0"  # The oracle stays on the CPU.
        if not (settings := Settings.current()).neuron_cores:
            os.environ.update(replace(settings, neuron_cores=len(find_devices().cores)).as_environment())
    elif name in ON_XLA:
        os.environ.setdefault("PJRT_DEVICE", "CPU")
        compile_quickly()
        require_xla(name)
    elif name in BUILT_IN or "PJRT_DEVICE" not in os.environ or os.environ["USE_TORCH_XLA"] == "0":
        os.environ["USE_TORCH_XLA"] = "0"  # Or accelerate would move every trainer to XLA, once it is installed.
        if installed_version("trl").startswith("1.15.") and name not in PEERS:
            os.environ.setdefault("TRITON_INTERPRET", "1")  # That release scores with a Triton kernel, even on a CPU.
    try:
        subject = built_in(name) if name in BUILT_IN else user_subject(name)
        from .declarations import declaration_of

        declaration_of(subject)  # Refused now, if it is wrong, and not in every scenario
        return subject
    except CannotRun:
        raise
    except (Exception, SystemExit) as error:
        raise CannotRun(f"The subject {name!r} could not be loaded: {Crash.of(error)}") from error


def may_leave_out(name: str) -> list[str]:
    """Patterns of the ids of scenarios."""
    return NOT_APPLICABLE_ON_NEURON.get((name, Settings.current().device), NOT_APPLICABLE.get(name, ["*"]))


def prepare_accelerator(name: str, device: str) -> None:
    if name in (*ON_XLA, "trainium"):
        raise CannotRun(f"--device is not for {name}, which chooses its own. Give eager, compile, reference or trl.")
    os.environ["USE_TORCH_XLA"] = "0"
    if device == STAND_IN:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        stand_in.install()


def compile_quickly() -> None:
    """For tiny models, optimising the CPU's machine code takes far longer than running it. The HLO is the same."""
    flags = os.environ.get("XLA_FLAGS", "")
    if os.environ["PJRT_DEVICE"] == "CPU" and "xla_backend_optimization_level" not in flags:
        os.environ["XLA_FLAGS"] = f"{QUICK_CODE} {flags}".strip()
        os.environ.setdefault("XLA_COMPILATION_CACHE_SIZE", "128")  # Or a worker keeps gigabytes of used graphs.


def require_xla(name: str) -> None:
    try:
        import_module("torch_xla")
    except Exception as error:
        fix = "Install grpo-conformance with its `xla` extra, on x86-64 Linux with Python 3.11 to 3.13."
        fix += " On any other system, check the same trainer with `nox -s conformance-cpu -- compile`."
        if "libpython" in str(error):
            fix = f"Add {sysconfig.get_config_var('LIBDIR')} to LD_LIBRARY_PATH."
        raise CannotRun(
            f"The subject {name!r} needs torch-xla, which does not load here ({type(error).__name__}: {error}). {fix}"
        ) from error


def built_in(name: str) -> Subject:
    if name in ("xla", "eager", "compile", "trainium"):
        from .neuron import NeuronSubject, TrainiumSubject

        return TrainiumSubject() if name == "trainium" else NeuronSubject(name)
    if name in PEERS:
        sys.path.insert(0, str(Path.cwd()))  # A fork in the working folder is the one to check.
        return subject_class(name)()
    if name in ("trl", "trl-xla"):
        from .trl.trainer import TrlOnXla, TrlSubject

        return TrlSubject() if name == "trl" else TrlOnXla()
    from ..oracle import load as oracle
    from .reference import ReferenceOnXla, ReferenceSubject

    if name == "reference-xla":
        return ReferenceOnXla(oracle.module("extras.trainer").GRPOTrainer)
    sys.path.insert(0, str(Path.cwd()))  # A fork in the working folder is the one to check.
    package = import_module("reference")
    return ReferenceSubject(getattr(package, "GRPOTrainer", None) or package.Trainer)


def user_subject(name: str) -> Subject:
    where, _, class_name = name.rpartition(":")
    sys.path.insert(0, str(Path(where).resolve().parent if where.endswith(".py") else Path.cwd()))
    if peer := peer_in_source(where, class_name):
        subject_class(peer)
    module = import_from(where)
    found: Any = getattr(module, class_name, None)
    if not hasattr(found, "__mro__"):
        trainers = [each for each in dir(module) if each.endswith("Trainer")]
        hint = f" It has {', '.join(trainers)}." if trainers else ""
        raise CannotRun(f"{where} has no class named {class_name!r}.{hint}")
    if peer := peer_among(found.__mro__):
        if f"{__name__}.peers.{peer}.shims" not in sys.modules:
            raise CannotRun(
                f"{class_name} is built on {TITLES[peer]}, which was imported before the suite could fit it to a CPU. "
                f"Give the file whose class inherits from {TITLES[peer]}'s, or begin {where} with "
                f"`import conformance.subjects.peers.{peer}.shims`."
            )
        return subject_class(peer)(found)
    ancestors = [f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in found.__mro__]
    if "trl.GRPOTrainer" in ancestors or "trl.RLOOTrainer" in ancestors:
        from .trl.trainer import TrlSubject

        return TrlSubject(found)
    if "neuron_impl.NeuronGRPOTrainer" in ancestors:
        from .neuron import NeuronSubject

        return NeuronSubject("eager" if os.environ.get("USE_TORCH_XLA") == "0" else "xla", found)
    if hasattr(found, "micro_batch_rows"):
        from .reference import ReferenceSubject

        return ReferenceSubject(found)
    is_partial = not hasattr(found, "train") and any(hasattr(found, each) for each in FUNCTIONS)
    try:
        inspect.signature(found).bind()
        if not is_partial:
            inspect.signature(found.train).bind("self", "job")
    except (AttributeError, TypeError) as error:
        raise CannotRun(
            f"{class_name} is not a subclass of trl.GRPOTrainer, a fork of the reference, or an adapter. "
            "An adapter is built with no arguments and has a method train(self, job), "
            f"or else some of the methods {', '.join(FUNCTIONS)}."
        ) from error
    if is_partial:
        from .functions import FunctionsSubject

        return FunctionsSubject(found())
    return found()


def import_from(where: str) -> ModuleType:
    if not where.endswith(".py"):
        return import_module(where)
    path = Path(where).resolve()
    if not path.is_file():
        raise CannotRun(f"There is no file {where}.")
    try:
        return import_file(f"_grpo_subject_{path.stem}", path)
    except ImportError as error:
        if "relative import" not in str(error):
            raise
        dotted = f"{path.parent.name}.{path.stem}"
        raise CannotRun(f"{where} is part of a package. Give it as {dotted}:Name, from the folder above.") from error
