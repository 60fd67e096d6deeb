"""YAML (or JSON) as people save it, read within limits."""

import re
from dataclasses import dataclass, field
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
"""Where YAML needs plain spaces, and text copied from a page may have no-break ones."""

_TAG = "tag:yaml.org,2002:"

_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_SafeLoader):
    """Gives only what JSON can hold, since the config travels to the jobs as JSON.

    Keys and dates stay the text that was typed.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[str, Any]:
        self.flatten_mapping(node)
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _refusal(key, "a list or mapping cannot be a key; write a name")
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
    """YAML forbids tabs as indentation. The narrowest width at which they line up is taken."""
    errors = []
    for expanded in dict.fromkeys(map(text.expandtabs, (2, 4, 8))):
        try:
            _check_structure(expanded)
            return yaml.load(expanded, Loader=_Loader)
        except (yaml.parser.ParserError, yaml.scanner.ScannerError) as error:
            errors.append(error)
    raise errors[0]


@dataclass
class _Collection:
    """A list or mapping that has been opened and not yet closed."""

    is_mapping: bool
    anchor: str | None
    values_before: int
    characters_before: int
    children: int = 0
    depth: int = 1
    keys: set[str] = field(default_factory=set)


def _check_structure(text: str) -> None:
    """Refuse repeated keys, and what is too deep or too large once its aliases are expanded.

    This reads the parser's events, so that nothing is built and no recursion starts.
    """
    opened = [_Collection(is_mapping=False, anchor=None, values_before=0, characters_before=0)]
    anchors: dict[str | None, tuple[int, int, int]] = {}
    values = characters = 0
    for event in yaml.parse(text, Loader=_Loader):
        size, length, depth = 1, 0, 0
        if isinstance(event, yaml.CollectionEndEvent):
            closed = opened.pop()
            anchors[closed.anchor] = (
                values - closed.values_before,
                characters - closed.characters_before,
                closed.depth,
            )
            opened[-1].depth = max(opened[-1].depth, closed.depth + 1)
        if not isinstance(event, yaml.NodeEvent):
            continue
        _add_child(opened[-1], event)
        if isinstance(event, yaml.CollectionStartEvent):
            is_mapping = isinstance(event, yaml.MappingStartEvent)
            opened.append(_Collection(is_mapping, event.anchor, values, characters))
        elif isinstance(event, yaml.ScalarEvent):
            length = len(event.value)
            anchors[event.anchor] = (size, length, depth)
        elif isinstance(event, yaml.AliasEvent):
            if any(collection.anchor == event.anchor for collection in opened):
                raise _refusal(event, f"*{event.anchor} stands inside itself; write the value out")
            size, length, depth = anchors.get(event.anchor, (size, length, depth))
            opened[-1].depth = max(opened[-1].depth, depth + 1)
        values, characters = values + size, characters + length
        if len(opened) - 1 + depth > MAX_DEPTH:
            raise _refusal(event, f"nested deeper than the limit of {MAX_DEPTH}; flatten it")
        if values > MAX_VALUES:
            raise _refusal(event, f"more than the limit of {MAX_VALUES:,} values; split the config")
        if characters > MAX_CHARACTERS:
            raise _refusal(
                event,
                f"its aliases expand to more than the limit of {MAX_CHARACTERS:,} characters; "
                "shorten what they repeat",
            )


def _add_child(parent: _Collection, event: yaml.NodeEvent) -> None:
    is_key = parent.is_mapping and parent.children % 2 == 0
    parent.children += 1
    if is_key and isinstance(event, yaml.ScalarEvent):
        if event.value in parent.keys:
            raise _refusal(event, f"the key {event.value!r} is given twice; keep one")
        parent.keys.add(event.value)


def _refusal(where: yaml.Event | yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=where.start_mark)  # type: ignore[arg-type]
