"""Reading text files as editors and shells write them."""

import codecs
from pathlib import Path

from ..errors import BadInput


def read_text(path: Path) -> str:
    """UTF-8, with or without a BOM, or the UTF-16 of Windows PowerShell. Line ends become "\\n"."""
    try:
        with path.open("rb") as file:
            utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        return path.read_text(encoding="utf-16" if utf16 else "utf-8-sig")
    except OSError as error:
        raise BadInput(f"{path} could not be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 (byte {error.start} is invalid). Save it as UTF-8.") from error
