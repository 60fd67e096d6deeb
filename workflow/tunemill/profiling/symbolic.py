"""The kernels of a Relax module or a PrimFunc, once its symbolic dimensions have values."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from tunemill.benchmark.kernels.alone import BoundKernel, Scalar
from tunemill.bundle.kernels import Argument, CompiledKernel
from tunemill.config.base import suggest
from tunemill.errors import TunemillError
from tunemill.support.rewriting import find, substitute

Shapes = dict[str, Sequence[Any]]
"""The shapes of inputs, by name. An extent is a number, a name or a TVM expression."""


def entry_function(subject: tvm.IRModule | tirx.PrimFunc) -> relax.Function | tirx.PrimFunc:
    if isinstance(subject, tirx.PrimFunc):
        return subject
    functions = {name.name_hint: function for name, function in subject.functions_items()}
    if "main" in functions:
        return functions["main"]
    graphs = [each for each in functions.values() if isinstance(each, relax.Function)]
    if len(candidates := graphs or list(functions.values())) != 1:
        raise TunemillError(
            "the module has several functions and no `main`; give that name to the one to time"
        )
    return candidates[0]


def input_shapes(function: relax.Function | tirx.PrimFunc) -> Shapes:
    if isinstance(function, tirx.PrimFunc):
        return {p.name: list(p.ty.shape) for p in function.params if tirx.is_buffer_var(p)}
    tensors = [p for p in function.params if isinstance(p.ty, relax.TensorType)]
    shapes = [p for p in function.params if isinstance(p.ty, relax.ShapeType)]
    declared = {p.name: list(p.ty.shape.values) for p in tensors if p.ty.shape is not None}
    return declared | {p.name: list(p.ty.values) for p in shapes if p.ty.values is not None}


def check_scalars(function: relax.Function | tirx.PrimFunc | None, given: Iterable[str]) -> None:
    parameters = function.params if isinstance(function, tirx.PrimFunc) else ()
    known = [parameter.name for parameter in parameters if not tirx.is_buffer_var(parameter)]
    for name in given:
        if name not in known:
            hint = suggest(name, known) if known else "only a PrimFunc with such arguments has one"
            raise TunemillError(f"there is no scalar {name!r}; {hint}")


def dimensions(shapes: Shapes) -> dict[str, tirx.Var]:
    return {variable.name: variable for variable in find(list(shapes.values()), tirx.Var)}


def solve(declared: Shapes, given: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """The dimensions' values that follow from shapes which the user gave."""
    values: dict[str, int] = {}
    for name, shape in given.items():
        if name not in declared:
            raise TunemillError(f"there is no input {name!r}; the inputs are {', '.join(declared)}")
        fits = len(shape) == len(declared[name])
        for extent, size in zip(declared[name], shape, strict=False):
            if isinstance(extent, tirx.Var | str):
                dimension = extent if isinstance(extent, str) else extent.name
                fits &= values.setdefault(dimension, size) == size
            elif isinstance(extent, int | tirx.IntImm):
                fits &= int(extent) == size
            else:
                raise TunemillError(
                    f"the input {name} has the extent {extent}; give its dimensions with --dim"
                )
        if not fits:
            wanted = "x".join(map(str, declared[name]))
            raise TunemillError(f"the input {name} cannot be {tuple(shape)}; its shape is {wanted}")
    return values


def kernels_at(
    subject: tvm.IRModule | tirx.PrimFunc, dims: Mapping[str, int], scalars: Mapping[str, Scalar]
) -> list[BoundKernel]:
    """The functions stay symbolic, as they would in use; only their arguments are concrete."""
    function = entry_function(subject)
    if isinstance(function, tirx.PrimFunc):
        name = str(function.attrs.get("global_symbol", "main"))
        arguments = tuple(_argument(parameter, dims, scalars) for parameter in function.params)
        return [_kernel(name, function, arguments, calls=1)]

    [entry] = [name for name, each in subject.functions_items() if each.same_as(function)]
    module = relax.transform.LegalizeOps()(subject)
    calls = Counter(_kernel_calls(module, entry.name_hint, dims))
    return [_kernel(name, module[name], args, n) for (name, args), n in calls.items()]


def _kernel_calls(
    module: tvm.IRModule, function: str, dims: Mapping[str, int]
) -> Iterator[tuple[str, tuple[Argument | Scalar, ...]]]:
    """Each kernel's name and arguments, also in the Relax functions that this one calls."""
    expressions: list[Any] = []
    relax.analysis.post_order_visit(module[function], expressions.append)
    for call in (each for each in expressions if isinstance(each, tvm.ir.Call)):
        if isinstance(call.op, tvm.ir.GlobalVar):
            if isinstance(callee := module[call.op], relax.Function):
                given = {
                    parameter.name: _tensor(operand.ty, dims).shape
                    for parameter, operand in zip(callee.params, call.args, strict=True)
                    if isinstance(operand.ty, relax.TensorType)
                }
                inner = solve(input_shapes(callee), given)
                yield from _kernel_calls(module, call.op.name_hint, inner)
        elif getattr(call.op, "name", "") in ("relax.call_tir", "relax.call_tir_inplace"):
            outputs = call.ty.fields if isinstance(call.ty, tvm.ir.TupleType) else [call.ty]
            if call.op.name.endswith("inplace"):
                places = zip(outputs, call.attrs.inplace_indices, strict=True)
                outputs = [output for output, written_to in places if int(written_to) < 0]
            inputs = [_operand(operand, dims) for operand in call.args[1].fields]
            yield call.args[0].name_hint, (*inputs, *(_tensor(ty, dims) for ty in outputs))


def _argument(
    parameter: tirx.Var, dims: Mapping[str, int], scalars: Mapping[str, Scalar]
) -> Argument | Scalar:
    if tirx.is_buffer_var(parameter):
        shape = tuple(_evaluate(extent, dims) for extent in parameter.ty.shape)
        return Argument(shape=shape, dtype=str(parameter.ty.dtype.dtype))
    value = dims.get(parameter.name, scalars.get(parameter.name, 1))
    return float(value) if "float" in str(parameter.ty.dtype) else int(value)


def _operand(operand: Any, dims: Mapping[str, int]) -> Argument | Scalar:
    if isinstance(operand.ty, relax.TensorType):
        return _tensor(operand.ty, dims)
    return operand.value if isinstance(operand, tirx.FloatImm) else _evaluate(operand, dims)


def _tensor(ty: Any, dims: Mapping[str, int]) -> Argument:
    shape = tuple(_evaluate(extent, dims) for extent in ty.shape.values)
    return Argument(shape=shape, dtype=str(ty.dtype.dtype))


def _evaluate(expression: Any, dims: Mapping[str, int]) -> int:
    variables = find(expression, tirx.Var)
    if unknown := [variable.name for variable in variables if variable.name not in dims]:
        raise TunemillError(
            f"{unknown[0]} is known only when the module runs; give that kernel's PrimFunc instead"
        )
    values = {variable: dims[variable.name] for variable in variables}
    return int(tvm.sym.Analyzer().simplify(substitute(expression, values)))


def _kernel(
    name: str, function: tirx.PrimFunc, arguments: tuple[Argument | Scalar, ...], calls: int
) -> BoundKernel:
    facts = CompiledKernel(
        segment="main",
        name=name,
        task="",
        family="",
        variant="",
        calls=calls,
        flops=_flops(function, arguments),
        tuned=False,
        arguments=tuple(argument for argument in arguments if isinstance(argument, Argument)),
        modules=(),
    )
    return BoundKernel(facts, function, arguments)


def _flops(function: tirx.PrimFunc, arguments: tuple[Argument | Scalar, ...]) -> int:
    """TVM counts operations only in loops of known length, so the lengths are filled in."""
    values: dict[tirx.Var, int] = {}
    for parameter, argument in zip(function.params, arguments, strict=True):
        if isinstance(argument, Argument):
            sizes = zip(parameter.ty.shape, argument.shape, strict=True)
            values |= {extent: size for extent, size in sizes if isinstance(extent, tirx.Var)}
        elif isinstance(argument, int):
            values[parameter] = argument

    def bounded(loop: tirx.For) -> tirx.For:
        extent = tvm.sym.Analyzer().simplify(substitute(loop.extent, values))
        return tirx.For(loop.loop_var, loop.min, extent, loop.kind, loop.body, loop.thread_binding)

    body = tvm_ffi.structural_map(function.body, (tirx.For, bounded))
    return int(tvm.s_tir.analysis.estimate_tir_flops(body))
