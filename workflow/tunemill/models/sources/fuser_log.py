"""`fuser_log:FILE`: the subgraphs that a TorchScript fuser logged, one model each."""

import re
from collections.abc import Sequence
from pathlib import Path

from tunemill.config.model import ModelSpec
from tunemill.errors import TunemillError
from tunemill.models.entry import ModelEntry
from tunemill.models.sources.base import Folders, LoadedModel, Source
from tunemill.support.text import MEBIBYTE, read_text

BEGIN, END = "<GRAPH_EXPORT>", "</GRAPH_EXPORT>"
MAX_LOG_BYTES = 512 * MEBIBYTE

_TAG = re.compile(r"\[(?:DUMP|UPDATE|DEBUG) [\w./-]{1,200}:\d+\] ?")


class FuserLog(Source):
    prefix = "fuser_log"
    options = frozenset({"graphs"})
    own_weights = True

    def entries(self, ref: str, spec: ModelSpec, folders: Folders) -> list[ModelEntry]:
        log = folders.file(ref)
        if spec.batch_size is not None:
            raise TunemillError("a fuser log's graphs have recorded shapes; remove `batch_size`")
        return [
            self.entry(str(n), spec, folders, name=f"{log.stem}-{n}", location=log, files=[log])
            for n in select(log, len(read_graphs(log)), spec.graphs)
        ]

    def load(self, entry: ModelEntry) -> LoadedModel:
        from tunemill.models.sources.script_graph import ScriptGraph

        graph = ScriptGraph(graph_of(entry))
        return LoadedModel(graph.module(), graph.example)


def read_graphs(log: Path) -> list[str | None]:
    """Each graph's text, without line prefixes. None for one that is cut short."""
    graphs: list[str | None] = []
    lines: list[str] | None = None
    is_tagged = False
    for line in read_text(log, MAX_LOG_BYTES, is_log=True).split("\n"):
        if line.rstrip().endswith(BEGIN):
            graphs.append(None)
            lines, is_tagged = [], _TAG.search(line) is not None
        elif lines is None:
            continue
        elif END in line:
            graphs[-1], lines = "\n".join(lines) + "\n", None
        elif not is_tagged:
            lines.append(line)
        # Lines without a tag are the program's own output.
        elif tag := _TAG.search(line):
            lines.append(line[tag.end() :])
    if not graphs:
        raise TunemillError(
            f"{log} holds no graphs; record standard error while a scripted model runs three "
            'times with PYTORCH_JIT_LOG_LEVEL=">>tensorexpr_fuser"'
        )
    return graphs


def select(log: Path, count: int, numbers: Sequence[int]) -> list[int]:
    for number in numbers:
        if not 0 <= number < count:
            raise TunemillError(f"{log} has no graph {number}; choose from 0 to {count - 1}")
    return list(dict.fromkeys(numbers or range(count)))


def whole(graph: str | None, log: Path, number: int) -> str:
    if graph is None:
        raise TunemillError(
            f"{log} is truncated inside graph {number}; record it again, or select other graphs"
        )
    return graph


def graph_of(entry: ModelEntry) -> str:
    log, number = entry.location, int(entry.ref)
    assert log is not None
    graphs = read_graphs(log)
    select(log, len(graphs), [number])
    return whole(graphs[number], log, number)
