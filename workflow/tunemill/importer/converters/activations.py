"""Activations. Those that our kernels compute in a fast form are not decomposed."""

from tvm import relax

from tunemill.importer.converters.arithmetic import scaled
from tunemill.importer.converters.registry import AtenCall, aten, converts
from tunemill.importer.converters.unary import libm
from tunemill.importer.tensor import Scalar, Tensor


@converts(aten.relu.default, aten.silu.default)
def relu_or_silu(call: AtenCall, x: Tensor) -> Tensor:
    return x.widened().apply(getattr(relax.op.nn, call.name))


@converts(aten.gelu.default)
def gelu(call: AtenCall, x: Tensor, *, approximate: str) -> Tensor:
    return x.widened().apply(relax.op.nn.gelu_tanh if approximate == "tanh" else relax.op.nn.gelu)


@converts(aten.hardsigmoid.default)
def hardsigmoid(call: AtenCall, x: Tensor) -> Tensor:
    return (x.widened() + 3).apply(relax.op.clip, 0.0, 6.0) * (1 / 6)


@converts(aten.hardswish.default)
def hardswish(call: AtenCall, x: Tensor) -> Tensor:
    return x.widened() * hardsigmoid(call, x)


@converts(aten.leaky_relu.default)
def leaky_relu(call: AtenCall, x: Tensor, slope: Scalar) -> Tensor:
    x = x.widened()
    return (x > 0).where(x, scaled(x, slope))


@converts(aten.elu.default)
def elu(call: AtenCall, x: Tensor, alpha: Scalar, scale: Scalar, input_scale: Scalar) -> Tensor:
    x = x.widened()
    below_zero = scaled(libm("expm1", scaled(x, input_scale)), alpha * scale)
    return (x > 0).where(scaled(x, scale), below_zero)


@converts(aten._softmax.default, aten._log_softmax.default)
def softmax(call: AtenCall, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """`half_to_float` only chooses the result's type, which `call` knows."""
    logarithm = call.node.target is aten._log_softmax.default
    op = relax.op.nn.log_softmax if logarithm else relax.op.nn.softmax
    rows = call.operand(x).reshape(*(x.shape or (1,)))
    return rows.apply(op, axis=x.axis(dim)).reshape(*x.shape)
