"""Parsing the YAML that users write. PyYAML has no limits of its own, and gives no line for some of its errors."""

from typing import Any

import yaml
from yaml.composer import ComposerError
from yaml.constructor import ConstructorError

MAX_REPEATED_CHARACTERS = 1_000_000


class BoundedLoader(yaml.SafeLoader):
    """Aliases of aliases multiply, so that 1 KB can stand for gigabytes. This counts them before any is expanded."""

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self.written = self.repeated = 0
        self.sizes: dict[yaml.Node, int] = {}  # Of each finished node, with its aliases written out

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event, before = self.peek_event(), self.written + self.repeated
        mark = event.start_mark
        node = super().compose_node(parent, index)
        if not isinstance(event, yaml.AliasEvent):
            self.written += 1 + len(getattr(event, "value", ""))
            self.sizes[node] = self.written + self.repeated - before
        elif node not in self.sizes:
            raise ComposerError(problem="an alias is inside the value that it repeats", problem_mark=mark)
        else:
            self.repeated += self.sizes[node]
        if self.repeated > MAX_REPEATED_CHARACTERS:
            problem = f"its aliases repeat more than {MAX_REPEATED_CHARACTERS:,} characters"
            raise ComposerError(problem=problem, problem_mark=mark)
        return node

    def get_single_node(self) -> yaml.Node | None:
        try:
            return super().get_single_node()
        except RecursionError:
            raise ComposerError(problem="its values are nested too deeply", problem_mark=self.get_mark()) from None

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except ValueError as error:  # Such as the date 2026-13-01
            raise ConstructorError(problem=str(error), problem_mark=node.start_mark) from error


def load_yaml(text: str | bytes) -> Any:
    """As `yaml.safe_load`. What is wrong with the text is a `yaml.YAMLError`."""
    return yaml.load(text, BoundedLoader)
