"""Naming a row by its file and line, where a trainer knows only its index."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import BadInput
from .columns import Rows

ROW = re.compile(r"^Row (\d+) of (train|eval)_dataset")


@contextmanager
def rows_located(datasets: dict[str, Rows]) -> Iterator[None]:
    """In warnings and in a ValueError. `datasets` has the rows of "train", and may have those of "eval"."""
    show = warnings.showwarning

    def located(message: object) -> str:
        return ROW.sub(lambda row: f"{list(datasets[row[2]])[int(row[1])]}: the row", str(message))

    def show_located(message: Warning | str, *rest: Any, **named: Any) -> None:
        show(UserWarning(located(message)) if ROW.match(str(message)) else message, *rest, **named)

    warnings.showwarning = show_located
    try:
        yield
    except ValueError as error:
        if ROW.match(str(error)):
            raise BadInput(located(error)) from error
        raise
    finally:
        warnings.showwarning = show
