"""Decides which operators TVM runs, and cuts the graph into as few segments as that allows."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch.fx import Node

from tunemill.importer.builder import RelaxBuilder, Unsupported
from tunemill.importer.convert import Conversion
from tunemill.importer.graph import AtenGraph, is_item


def refusals(graph: AtenGraph, known: Mapping[Node, str] | None = None) -> dict[Node, str]:
    """The operators that stay in PyTorch, each with the reason. Found by converting them all."""
    refused = dict(known or {})
    builder = RelaxBuilder()
    with builder.function():
        conversion = Conversion(graph, builder)
        for node in graph.operations:
            if is_item(node):
                continue
            try:
                conversion.convert(node)
            except Unsupported as refusal:
                refused[node] = str(refusal)
    for node in list(refused):
        if "as_strided" in str(node.target):
            reason = "an operator that stays in PyTorch reads the storage behind this view"
            refused = dict.fromkeys(views_behind(node.args[0])[0], reason) | refused
    return {node: refused[node] for node in graph.operations if node in refused}


def views_behind(node: Node) -> tuple[list[Node], Node]:
    """The view operators that lead to a value, and the value whose memory it shares."""
    views: list[Node] = []
    while True:
        producer = node.args[0] if is_item(node) else node
        if not (isinstance(producer.target, torch._ops.OpOverload) and producer.target.is_view):
            return views, node
        views.append(producer)
        node = producer.args[0]


def partition(graph: AtenGraph, refused: dict[Node, str]) -> dict[int, list[Node]]:
    """The segments by turn; the even ones are TVM's. Each operator joins the earliest it can."""
    turn_of: dict[Node, int] = {}
    turns: dict[int, list[Node]] = defaultdict(list)
    for node in graph.operations:
        turn = max((turn_of.get(read, 0) for read in node.all_input_nodes), default=0)
        if not is_item(node) and (turn % 2 == 1) != (node in refused):
            turn += 1
        turn_of[node] = turn
        turns[turn].append(node)
    return dict(sorted(turns.items()))
