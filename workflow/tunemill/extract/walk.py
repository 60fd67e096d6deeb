"""The walk over a Relax function that turns each of its operators into kernels."""

import re
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax
from tvm.ir import GenericConst

from tunemill.errors import ModelError
from tunemill.extract import elementwise, images, movement, products, reductions
from tunemill.extract.graph import Graph, Node
from tunemill.extract.operators import Site, shape_of
from tunemill.extract.views import Buffer, View
from tunemill.importer.legalize import legalize
from tunemill.kernels.generic import Generic, Stock
from tunemill.targets.target import Cpu

RULES = elementwise.RULES | movement.RULES | reductions.RULES | products.RULES | images.RULES


def graph_of(
    module: tvm.IRModule, weights: Sequence[np.ndarray], modules: Mapping[str, str], cpu: Cpu | None
) -> Graph:
    """Without a `cpu`, the module must call only TIR functions, which become stock kernels."""
    graph, main = Graph(), module["main"]
    count = len(main.params) - len(weights)
    arguments = []
    for parameter, weight in zip(main.params, [None] * count + list(weights), strict=True):
        shape = shape_of(parameter)
        buffer = Buffer(
            prod(shape), str(parameter.ty.dtype), None if weight is None else weight.view
        )
        arguments.append(View.whole(buffer, shape))
    graph.inputs = arguments[:count]
    results = _Walk(graph, module, cpu, modules).call(arguments)
    graph.outputs = [graph.contiguous(view) for view in results]
    graph.prune()
    return graph


class _Walk:
    def __init__(
        self, graph: Graph, module: tvm.IRModule, cpu: Cpu | None, modules: Mapping[str, str]
    ) -> None:
        self.graph, self.module, self.cpu, self.modules = graph, module, cpu, modules
        self.values: dict[relax.Var, Any] = {}

    def call(self, arguments: Sequence[View]) -> Any:
        main = self.module["main"]
        self.values.update(zip(main.params, arguments, strict=True))
        for block in main.body.blocks:
            for binding in block.bindings:
                self.graph.module = self.modules.get(binding.var.name, self.graph.module)
                self.values[binding.var] = self.lower(binding.value)
        return self.lower(main.body.body)

    def lower(self, expression: relax.Expr) -> Any:
        if isinstance(expression, relax.Var):
            return self.values[expression]
        if isinstance(expression, GenericConst):
            return View.constant(
                shape_of(expression), str(expression.ty.dtype), expression.value.numpy
            )
        if isinstance(expression, relax.Tuple):
            return [self.lower(field) for field in expression.fields]
        if isinstance(expression, relax.TupleGetItem):
            return self.lower(expression.tuple_value)[expression.index]
        if expression.op.name == "relax.call_tir":
            return self._function(expression)
        if self.cpu is not None:
            site = Site(self.graph, self.cpu, expression, self.lower, self._legalized)
            if site.name in RULES and (view := RULES[site.name](site)):
                return view
        return self._other(expression)

    def _other(self, call: relax.Call) -> Any:
        variables = list(relax.analysis.free_vars(call))

        def rebuild(*parameters: relax.Var) -> relax.Call:
            bound = dict(zip(variables, parameters, strict=True))
            return tvm_ffi.structural_map(call, (relax.Var, lambda var: bound.get(var, var)))

        return self._legalized(rebuild, [self.values[variable] for variable in variables])

    def _legalized(self, make: Callable[..., relax.Call], views: list[View]) -> Any:
        """Lower one call by TVM's own definition of its operator."""
        parameters = [relax.Var("x", relax.TensorType(view.shape, view.dtype)) for view in views]
        builder, call = relax.BlockBuilder(), make(*parameters)
        with builder.function("main", parameters):
            builder.emit_func_output(builder.emit(call))
        module = legalize(builder.get())
        left = [b.value for block in module["main"].body.blocks for b in block.bindings]
        if any(isinstance(value, relax.Call) and value.op.same_as(call.op) for value in left):
            raise ModelError("fail_build", f"TVM has no kernel for {call.op.name}")
        return _Walk(self.graph, module, self.cpu, {}).call(views)

    def _function(self, call: relax.Call) -> View | list[View]:
        name = re.sub(r"\W|\d+(?=_|$)", "", call.args[0].name_hint, flags=re.ASCII)[:48]
        function = self.module[call.args[0]].without_attr("global_symbol")
        views = [self.graph.contiguous(view) for view in self.lower(call.args[1])]
        several = isinstance(call.ty, relax.TupleType)
        outputs = []
        for kind in call.ty.fields if several else [call.ty]:
            shape = [int(size) for size in kind.shape.values]
            outputs.append(View.whole(Buffer(prod(shape), str(kind.dtype)), shape))
        fields = {"name": name, "source": tvm.ir.save_json(function)}
        family = Stock if self.cpu is None else Generic
        buffers = [view.buffer for view in outputs]
        self.graph.nodes.append(Node(family, views, buffers, fields, {}, [self.graph.module]))
        return outputs if several else outputs[0]
