"""Showing text that comes from a user's data, model or code."""

import re

# Control characters but for tab and newline, lone surrogates, and what XML forbids besides
UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Spell out, as in `\\x1b`, each character that could drive a terminal or break a file."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
