"""Keeping a subject's text fit to send and to store."""

from typing import Any

LONGEST_MESSAGE, LONGEST_TEXT = 2000, 12_000


def shortened(text: str, most: int) -> str:
    """Both ends are kept, as a cause may be at either. What this gives is not shortened again."""
    if len(text) <= most:
        return text
    kept = most // 2 - 25
    return f"{text[:kept]} [{len(text) - 2 * kept:,} characters left out] {text[-kept:]}"


def storable(value: Any) -> Any:
    """With every string in it shortened, and valid in UTF-8: a byte that did not decode is spelt out."""
    if isinstance(value, str):
        return shortened(value.encode(errors="backslashreplace").decode(), LONGEST_TEXT)
    if isinstance(value, dict):
        return {storable(key): storable(each) for key, each in value.items()}
    return type(value)(map(storable, value)) if type(value) in (list, tuple) else value
