"""Showing text that comes from a user's data, model or code."""

import logging
import re

# Control characters but for tab and newline, lone surrogates, and what XML forbids besides
UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Spell out, as in `\\x1b`, each character that could drive a terminal or break a file."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def hide_xla_default() -> None:
    """torch-xla logs this as it is imported, even for a run that never uses it. The trainer names its own device."""
    logging.getLogger().addFilter(lambda record: record.msg != "Defaulting to PJRT_DEVICE=CPU")
