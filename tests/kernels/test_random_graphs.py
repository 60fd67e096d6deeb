"""Whole random graphs against PyTorch, at default and at random schedules."""

import faulthandler
import itertools
import math
import runpy
from collections import Counter
from pathlib import Path

import pytest
import torch

Graph = runpy.run_path(str(Path(__file__).with_name("random_graphs.py")))["Graph"]
JUDGE = runpy.run_path(str(Path(__file__).with_name("rounding_judge.py")))
references_of, judge = JUDGE["references"], JUDGE["judge"]

GRAPHS, QUICK_GRAPHS = 2000, 20
TOGETHER = 10
"""Graphs in one model, as an export costs more than their kernels."""
STALL_SECONDS = 300
"""Some thirty times what a model takes. Only ending the process ends a stall inside TVM."""


class Together(torch.nn.Module):
    def __init__(self, graphs):
        super().__init__()
        self.graphs = torch.nn.ModuleList(graphs)

    def forward(self, *inputs):
        rest = iter(inputs)
        parts = (graph(*itertools.islice(rest, len(graph.given))) for graph in self.graphs)
        return tuple(itertools.chain(*parts))


@pytest.fixture
def no_stall():
    faulthandler.dump_traceback_later(STALL_SECONDS, exit=True)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.mark.parametrize(
    "first",
    [
        pytest.param(first, marks=[pytest.mark.slow] * (first >= QUICK_GRAPHS))
        for first in range(0, GRAPHS, TOGETHER)
    ],
)
@torch.no_grad()
def test_random_graphs(first, imported, build, no_stall):
    graphs = [Graph(seed) for seed in range(first, first + TOGETHER)]
    folder = imported(Together(graphs), *(x for graph in graphs for x in graph.given))
    at_random = build(folder, seed=first // TOGETHER, random_schedules=True)
    bundles = {"default": build(folder), "random": at_random}
    if first % 100 == 0:
        bundles["stock"] = build(folder, space="stock")
    problems, judged, elements = {}, 0, 0
    for kind, sets in enumerate(zip(*(graph.input_sets() for graph in graphs), strict=True)):
        answers = list(map(references_of, graphs, sets))
        for name, (bundle, _) in bundles.items():
            outputs = iter(bundle.run([x for inputs in sets for x in inputs]))
            for graph, references in zip(graphs, answers, strict=True):
                own = list(itertools.islice(outputs, len(graph.results)))
                problem, count = judge(graph, references, own)
                judged, elements = judged + count, elements + sum(x.numel() for x in own)
                if problem:
                    problems.setdefault(graph, f"{name} schedules, inputs {kind}: {problem}")
    assert not problems, "\n\n".join(f"{graph}\n{text}" for graph, text in problems.items())
    assert judged > elements / 2


@torch.no_grad()
def test_the_judge_notices_wrong_answers():
    faults = {
        "one per mille": lambda x: x * 1.001,
        "lost NaN": lambda x: x.nan_to_num(0, math.inf, -math.inf),
        "unsigned zeros": lambda x: x + 0,
    }
    noticed = Counter()
    for graph in map(Graph, range(40)):
        for inputs in graph.input_sets()[::2]:
            references = references_of(graph, inputs)
            assert judge(graph, references, references[0])[0] is None
            for name, spoil in faults.items():
                spoilt = [spoil(x) if x.is_floating_point() else x for x in references[0]]
                noticed[name] += judge(graph, references, spoilt)[0] is not None
    assert min(noticed.values()) >= 5, noticed
