"""Running a script as it is, recording the first trainer that it trains, and ending it after the last chosen step.

    python -m conformance.recording.script SETTINGS SCRIPT [ARGS ...]

A trainer's module is patched when the script imports it, since a script may first set variables or import a patcher.
"""

import json
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

# The class in each module. A fork of the reference has another package's name.
TRAINERS = {"transformers.trainer": "Trainer", "neuron_impl.trainer.api": "NeuronGRPOTrainer"}
# Those that are recorded, of the many that are built on transformers' class. Unsloth's is a copy of TRL's.
ON_TRANSFORMERS = {"GRPOTrainer", "RLOOTrainer", "UnslothGRPOTrainer"}


class AfterImport(MetaPathFinder):
    def __init__(self, patch: Callable[[type], None]) -> None:
        self.patch = patch

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in TRAINERS and not name.endswith(".trainer"):
            return None
        spec: Any = PathFinder.find_spec(name, path)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                for each in list(vars(module).values()):
                    is_own = isinstance(each, type) and each.__module__ == name
                    if is_own and (each.__name__ == TRAINERS.get(name) or hasattr(each, "micro_batch_rows")):
                        self.patch(each)

            spec.loader.exec_module = execute_and_patch
        return spec


class ScriptRun:
    def __init__(self, folder: str, steps: int, **keeping: Any) -> None:
        self.folder, self.steps, self.keeping, self.has_begun = Path(folder), steps, keeping, False

    def patch(self, trainer_class: Any) -> None:
        train = trainer_class.train

        @wraps(train)
        def recorded(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            is_other = trainer_class.__module__ == "transformers.trainer" and not any(
                cls.__name__ in ON_TRANSFORMERS for cls in type(trainer).__mro__
            )
            if self.has_begun or is_other:
                return train(trainer, *args, **kwargs)
            self.begin(trainer)
            train(trainer, *args, **kwargs)
            return stop()  # The run is shorter than the chosen steps.

        trainer_class.train = recorded

    def begin(self, trainer: Any) -> None:
        from .recorder import FirstSteps, Keeping, Recorder

        self.has_begun = True
        Recorder(trainer, self.folder, FirstSteps(self.steps, stop), Keeping(**self.keeping)).view.stop_saving()


def stop() -> None:
    """At once, or the script's `finally` could save or upload a model of a few steps over a real one."""
    sys.stdout.flush()
    print(file=sys.stderr, flush=True)  # After a progress bar
    os._exit(0)


if __name__ == "__main__":
    settings, *sys.argv[:] = sys.argv[1:]
    sys.meta_path.insert(0, AfterImport(ScriptRun(**json.loads(settings)).patch))
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
