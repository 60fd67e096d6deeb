"""Reads a config's YAML or JSON, and refuses one that is too large or too deep."""

import re
from pathlib import Path
from typing import Any

import yaml

from tunemill.errors import TunemillError
from tunemill.support.text import MEBIBYTE, one_line, read_text, without_fences

MAX_BYTES = 2 * MEBIBYTE
MAX_DEPTH = 32
MAX_VALUES = 200_000
MAX_CHARACTERS = 4_000_000

_SPACING = re.compile(r"(^|[:,-])[ \u00a0]+", re.MULTILINE)
"""Where YAML needs plain spaces. Text that was copied from a web page may have no-break ones."""

_TAG = "tag:yaml.org,2002:"

_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_SafeLoader):
    """Builds only what JSON can hold, since jobs get the config as JSON.

    Keys and dates stay the text that was typed.
    """

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._flattened: set[yaml.Node] = set()

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Checks a mapping's own keys, before `<<` adds others that they may override."""
        keys = set()
        for key, _ in () if node in self._flattened else node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _refusal(key, "a list or mapping cannot be a key; write a name")
            if key.value in keys:
                raise _refusal(key, f"the key {key.value!r} is given twice; keep one")
            keys.add(key.value)
        self._flattened.add(node)
        super().flatten_mapping(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[str, Any]:
        self.flatten_mapping(node)
        return {key.value: self.construct_object(value, deep) for key, value in node.value}

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        kind = node.tag.removeprefix(_TAG)
        if isinstance(node, yaml.ScalarNode) and kind in ("timestamp", "value", "merge"):
            return node.value
        if kind in ("binary", "set", "omap", "pairs"):
            raise _refusal(node, f"a config cannot hold !!{kind}; remove the tag")
        if kind == "map" and not isinstance(node, yaml.MappingNode):
            raise _refusal(node, "the value is no mapping; remove the tag")
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, TypeError):
            raise _refusal(node, f"the value cannot be read as {kind}; correct it") from None


def read_mapping(path: Path) -> dict[str, Any]:
    text = without_fences(read_text(path, MAX_BYTES))
    text = _SPACING.sub(lambda match: match[0].replace("\u00a0", " "), text)
    try:
        content = _parse(text)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise TunemillError(f"{path}{line}: {one_line(str(error.problem))}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise TunemillError(f"{path} is not valid YAML: {one_line(str(error))}") from None
    if content is None:
        return {}
    if not isinstance(content, dict):
        raise TunemillError(f"{path} must hold keys at its top level, starting with `models:`")
    return content


def _parse(text: str) -> Any:
    """YAML forbids tabs as indentation, so they become spaces.

    No one width serves: a file that mixes tabs and spaces lines up only at its editor's width.
    """
    errors = []
    for expanded in dict.fromkeys(map(text.expandtabs, (2, 4, 8))):
        try:
            _check_limits(expanded)
            return yaml.load(expanded, Loader=_Loader)
        except (yaml.parser.ParserError, yaml.scanner.ScannerError) as error:
            errors.append(error)
    raise errors[0]


def _check_limits(text: str) -> None:
    """Refuses what is too deep or too large once its aliases are expanded.

    This reads the parser's events, so that nothing is built and no recursion starts.
    """
    expanded: list[yaml.Event] = []
    anchored: dict[str | None, slice] = {}
    opened: list[tuple[str | None, int]] = []
    values = characters = 0
    for event in yaml.parse(text, Loader=_Loader):
        events = [event]
        if isinstance(event, yaml.AliasEvent):
            if event.anchor in dict(opened):
                raise _refusal(event, f"*{event.anchor} stands inside itself; write the value out")
            events = expanded[anchored.get(event.anchor, slice(0))]
        for each in events:
            if isinstance(each, yaml.NodeEvent):
                opened.append((each.anchor, len(expanded)))
                values, characters = values + 1, characters + len(getattr(each, "value", ""))
            expanded.append(each)
            if isinstance(each, yaml.ScalarEvent | yaml.CollectionEndEvent):
                anchor, start = opened.pop()
                anchored[anchor] = slice(start, len(expanded))
            if len(opened) > MAX_DEPTH:
                raise _refusal(event, f"nested deeper than the limit of {MAX_DEPTH}; flatten it")
        if values > MAX_VALUES:
            raise _refusal(event, f"more than the limit of {MAX_VALUES:,} values; split the config")
        if characters > MAX_CHARACTERS:
            limit = f"the limit of {MAX_CHARACTERS:,} characters"
            raise _refusal(
                event, f"its aliases expand to more than {limit}; shorten what they repeat"
            )


def _refusal(where: yaml.Event | yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=where.start_mark)  # type: ignore[arg-type]
