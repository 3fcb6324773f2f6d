"""Reading text files as editors and shells write them."""

import codecs
from pathlib import Path

from ..errors import BadInput


def read_text(path: Path) -> str:
    """UTF-8, with or without a BOM, or the UTF-16 of Windows PowerShell.

    Line ends that are all of one kind become "\\n". Where they differ, some are inside cells, and all are kept.
    """
    try:
        with path.open("rb") as file:
            utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with path.open(encoding="utf-16" if utf16 else "utf-8-sig", newline="") as file:
            text = file.read()
            return text.replace(file.newlines, "\n") if isinstance(file.newlines, str) else text
    except OSError as error:
        raise BadInput(f"{path} could not be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise BadInput(
            f"{path}, line {line}: this is not {error.encoding.upper()} ({error.reason}). Save the file as UTF-8."
        ) from error
