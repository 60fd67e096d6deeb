"""MetaSchedule's own JSON, a workload or a record, as bytes that are copied and never rewritten.

A database can outgrow memory, so only each payload's digest and place in its file are kept.
"""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from tunemill.errors import TunemillError
from tunemill.support.records import digest


class Span(NamedTuple):
    path: Path
    offset: int
    length: int

    def read(self) -> bytes:
        (content,) = read_spans([self])
        return content


def read_spans(spans: Iterable[Span]) -> Iterator[bytes]:
    for path, run in groupby(spans, key=lambda span: span.path):
        with path.open("rb", buffering=0) as file:
            for span in run:
                file.seek(span.offset)
                content = file.read(span.length)
                if len(content) != span.length:
                    raise TunemillError(f"{path} changed while it was being read; run again")
                yield content


def encode(payload: Any) -> bytes:
    # TVM's parser has no \u escapes.
    return json.dumps(payload, separators=(",", ":"), ensure_ascii=False).encode()


def workload_id(workload: bytes) -> str:
    """The digest of the module alone: the hash before it may differ between machines."""
    return digest(workload.partition(b",")[2].strip(b' "]'))


def record_id(workload: str, record: bytes) -> str:
    return digest(workload.encode() + record)
