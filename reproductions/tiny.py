"""A tiny random model for each reproduction."""

from collections.abc import Callable
from typing import Any

from conformance.fixtures.folders import new_folder
from conformance.fixtures.models import build_model, build_tokenizer, saved_model
from scenarios.kinds import Model
from scenarios.runs import FAMILIES
from scenarios.vocabulary import END_OF_TURN, EOS, PAD

__all__ = ["END_OF_TURN", "EOS", "FAMILIES", "PAD", "Model", "build_model", "build_tokenizer", "new_folder"]


def folder_of(model: Model) -> str:
    return saved_model(model)[0]


def error_of(call: Callable[[], Any]) -> str:
    try:
        call()
    except Exception as error:
        return str(error)
    return ""
