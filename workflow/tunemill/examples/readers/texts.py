"""`FILE.txt`: one text a line, for a Hugging Face model's own tokenizer."""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tunemill.errors import TunemillError
from tunemill.examples.batching import Arrays, Shapes
from tunemill.examples.items import Item
from tunemill.examples.readers.base import Request
from tunemill.models.data import MAX_TEXT_BYTES
from tunemill.models.sources import SOURCES
from tunemill.support.text import read_text

MAX_LINES = 2_000_000
MAX_CHARACTERS_PER_TOKEN = 64
"""The rest of a longer line would be truncated, so it is not given to the tokenizer."""

TOKENS = "input_ids"
DECODER_TOKENS = "decoder_input_ids"
_MADE = (TOKENS, "attention_mask", "token_type_ids", DECODER_TOKENS)


def read(request: Request) -> Iterator[Item]:
    lines = read_lines(request.data.path)
    encoder, texts = _Encoder(request), list(lines)
    for text in map(texts.__getitem__, request.chosen(len(texts))):
        origin = f"line {lines[text]} of {request.data}"
        item = request.item(encoder.at_own_length(text), None, origin)
        yield dataclasses.replace(item, resize=functools.partial(encoder.at_shapes, text))


def read_lines(path: Path) -> dict[str, int]:
    """Each distinct text, with the first line that holds it. Blank lines are skipped."""
    content = read_text(path, MAX_TEXT_BYTES)
    if content.count("\n") > MAX_LINES:
        raise TunemillError(f"{path.name} has more than {MAX_LINES:,} lines; keep a part of them")
    lines: dict[str, int] = {}
    for number, line in enumerate(content.split("\n"), start=1):
        # Files that were joined hold a byte order mark where each began.
        if text := line.replace("\ufeff", "").strip():
            lines.setdefault(text, number)
    if not lines:
        raise TunemillError(f"{path.name} holds no text; write one a line")
    return lines


class _Encoder:
    def __init__(self, request: Request) -> None:
        self._signature, self._config = request.signature, request.module.config
        self._names = [info.name for info in request.signature.inputs]
        for info in request.signature.inputs:
            if info.name not in _MADE or len(info.shape) != 2 or TOKENS not in self._names:
                raise TunemillError(
                    f"a text cannot give the model's input {info.name}, of shape {info.shape}; "
                    "give its inputs as FILE.npz or path:FILE,function:NAME"
                )
        self._tokenizer = SOURCES[request.entry.source].tokenizer(request.entry, request.module)
        self._position = self._names.index(TOKENS)

    def at_own_length(self, text: str) -> Arrays:
        """Within the range of a symbolic length. A static one is padded or truncated to."""
        sizes = {}
        for dimension in self._signature.dimensions:
            if any(axis == 1 for _, axis in dimension.axes):
                length = len(self._encode(text, dimension.max, padding=False)[TOKENS])
                sizes[dimension.name] = min(max(length, dimension.min), dimension.max)
        return self.at_shapes(text, tuple(self._signature.input_shapes(sizes)), False)

    def at_shapes(self, text: str, shapes: Shapes, fill: bool) -> Arrays:
        length = shapes[self._position][1]
        if fill:
            text = " ".join([text[: MAX_CHARACTERS_PER_TOKEN * length]] * length)
        made = dict(self._encode(text, length, padding="max_length"))
        if DECODER_TOKENS in self._names:
            # The decoder is given the text too, after its start token, as in training.
            own = shapes[self._names.index(DECODER_TOKENS)][1]
            start = getattr(self._config, "decoder_start_token_id", None) or 0
            made[DECODER_TOKENS] = [start, *self._encode(text, own, padding="max_length")[TOKENS]]
        # A tokenizer keeps its special tokens even where they alone are too long.
        pairs = zip(self._signature.inputs, shapes, strict=True)
        return tuple(np.array([made[info.name][: shape[1]]], info.dtype) for info, shape in pairs)

    def _encode(self, text: str, length: int, padding: bool | str) -> Any:
        return self._tokenizer(
            text[: MAX_CHARACTERS_PER_TOKEN * length],
            max_length=length,
            truncation=True,
            padding=padding,
            return_attention_mask=True,
            return_token_type_ids=True,
        )
