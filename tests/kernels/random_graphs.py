"""A seeded generator of small graphs. Each operator says how much rounding it may add."""

import math
import random
from dataclasses import dataclass

import torch
from torch.nn import functional as F

LARGEST = 20_000

FLOATS = [0.0, 1.0, -1.0, 0.5, 3.0, 0.1, 12582912.0, 1e30, 1e-30, math.inf]
SPECIAL_FLOATS = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1e30, -1e30, 3e38, 1e-30, 1.0, 2.64]


@dataclass
class Operator:
    name: str
    function: object
    operands: tuple
    terms: object = None
    """Gives the size of the terms behind each element, from the result and the operands. None for
    an operator whose result is exactly defined."""
    signs_zeros: bool = True
    """False if PyTorch's own kernels disagree about the sign of a zero."""


def own_size(result, *_):
    return result.abs()


def on_magnitudes(function):
    return lambda _, *operands: function(*(x.abs() for x in operands))


class Graph(torch.nn.Module):
    NOISE = 4e-6
    """Relative to an operator's terms. The approximations and the sums err by a tenth of this."""

    def __init__(self, seed):
        super().__init__()
        self.seed, self.draw = seed, random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.float = torch.float64 if self.draw.random() < 0.08 else torch.float32
        self.int = self.draw.choice([torch.int32, torch.int32, torch.int64, torch.int8])
        self.operators, self.values, self.given = [], [], []
        self.latest = self.input(self.shape(), self.draw.choice([self.float] * 5 + [self.int]))
        kinds = self.draw.choice(MIXES)
        for _ in range(self.draw.randint(2, 9)):
            self.draw.choice(kinds)(self)
        if not any(self.operators):
            elementwise(self)
        computed = [number for number, each in enumerate(self.operators) if each]
        read = {number for each in filter(None, self.operators) for number in each.operands}
        self.results = [number for number in computed if number not in read]

    def __str__(self):
        lines = [
            f"v{number} {value.dtype} {list(value.shape)} = "
            + (f"{operator.name}{operator.operands}" if operator else "input")
            for number, (value, operator) in enumerate(
                zip(self.values, self.operators, strict=True)
            )
        ]
        return "\n".join([f"graph {self.seed}", *lines])

    def forward(self, *inputs, disturb=None):
        values, inputs = [], iter(inputs)
        for operator in self.operators:
            if operator is None:
                values.append(next(inputs))
                continue
            operands = [values[number] for number in operator.operands]
            result = operator.function(*operands)
            values.append(disturb(operator, result, operands) if disturb else result)
        return tuple(values[number] for number in self.results)

    def size(self, most):
        return self.draw.choice([1, 2, 3, 4, 8, 16, 17, 32, self.draw.randint(1, most)][: most + 1])

    def shape(self):
        if self.draw.random() < 0.4:
            channels = self.draw.choice([1, 3, 8, 16, 24, 32])
            return self.draw.randint(1, 2), channels, *(self.draw.randint(1, 14) for _ in "hw")
        return *(self.size(6) for _ in range(self.draw.randint(0, 2))), self.size(130)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=self.float)

    def ordinary(self, shape, dtype):
        if dtype.is_floating_point:
            return self.normal(*shape)
        low, high = (0, 2) if dtype == torch.bool else (-100, 100)
        return torch.randint(low, high, shape, generator=self.generator).to(dtype)

    def input(self, shape, dtype):
        self.given.append(self.ordinary(shape, dtype))
        self.values.append(self.given[-1])
        self.operators.append(None)
        return len(self.values) - 1

    def add(self, name, function, *operands, **options):
        value = function(*(self.values[number] for number in operands))
        grows = value.numel() > max(LARGEST, self.values[operands[0]].numel())
        if value.numel() and value.ndim and not grows:
            self.values.append(value)
            self.operators.append(Operator(name, function, operands, **options))
            self.latest = len(self.values) - 1

    def pick(self, dtype=None):
        """Usually the latest value, so that kernels fuse; else an earlier one, to share it."""
        number = self.latest if self.draw.random() < 0.8 else self.draw.randrange(len(self.values))
        if dtype is None or self.values[number].dtype == dtype:
            return number
        if dtype == torch.bool:
            self.add("> 0", lambda x: x > 0, number)
        elif dtype == self.float or self.values[number].dtype == torch.bool:
            self.add(f"to {dtype}", lambda x: x.to(dtype), number)
        else:  # a float outside the type's range has no defined integer
            self.add("to int", lambda x: x.nan_to_num(0).clamp(-99, 99).to(dtype), number)
        return self.latest

    def partner(self, number, dtype=None):
        """The value itself, another of its shape, or a new input that broadcasts to it."""
        shape, dtype = self.values[number].shape, dtype or self.values[number].dtype
        alike = [n for n, x in enumerate(self.values) if (x.shape, x.dtype) == (shape, dtype)]
        if alike and self.draw.random() < 0.6:
            return self.draw.choice(alike)
        return self.input([size if self.draw.random() < 0.8 else 1 for size in shape], dtype)

    def axis(self, number):
        return self.draw.randrange(self.values[number].ndim)

    def image(self):
        x = self.pick(self.float)
        if self.values[x].ndim != 4:
            self.add("as image", lambda x: x.reshape(1, -1, *(1, 1, *x.shape)[-2:]), x)
            return self.latest
        return x

    def input_sets(self):
        """Ordinary numbers, a few special ones, many, and constant rows."""
        sprinkled = ([self.special(x, share) for x in self.given] for share in (0.004, 0.3))
        rows = [x[..., :1].expand_as(x).clone() for x in self.given]
        constant = [torch.full_like(x, 2.64) for x in self.given]
        return [self.given, *sprinkled, rows, constant]

    def special(self, x, share):
        if x.dtype == torch.bool:
            return x & (share < 0.1)
        if x.is_floating_point():
            table = SPECIAL_FLOATS if share > 0.1 else SPECIAL_FLOATS[:3]
        else:
            low, high = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
            table = [low, low + 1, high, high - 1, 0, -1, high // 2 + 1, math.isqrt(high) + 1]
        flat = x.flatten().clone()
        for _ in range(math.ceil(share * min(len(flat), 1000))):
            flat[self.draw.randrange(len(flat))] = self.draw.choice(table)
        return flat.view_as(x)


def elementwise(graph):
    x = graph.pick()
    dtype = graph.values[x].dtype
    if dtype == torch.bool:
        return mask(graph)
    draw, real = graph.draw, dtype.is_floating_point
    if real:
        c = draw.choice(FLOATS)
    else:
        limits = torch.iinfo(dtype)
        c = draw.choice([0, 1, -1, 3, 4, -7, 65536 % limits.max, limits.max, limits.min])
    exact = {
        "x + c": lambda x: x + c,
        "c - x": lambda x: c - x,
        "x * c": lambda x: x * c,
        "(x + c) - c": lambda x: (x + c) - c,
        "x - x": lambda x: x - x,
        "x * c > 0": lambda x: x * c > 0,
        "x + c > x": lambda x: x + c > x,
        "~(x > c)": lambda x: ~(x > c),
        "~(x <= c)": lambda x: ~(x <= c),
        "x == c": lambda x: x == c,
        "x != c": lambda x: x != c,
        "-x": torch.neg,
        "abs": torch.abs,
        "x * x": lambda x: x * x,
    }
    if real:
        exact |= {
            "x / x": lambda x: x / x,
            "x * c * (1 / c)": lambda x: x * c * (1 / (c or 1)),
            "1 / x": torch.reciprocal,
            "floor": torch.floor,
            "round": torch.round,
            "isnan": torch.isnan,
            "isinf": torch.isinf,
        }
    elif c:
        exact |= {"x // c": lambda x: x // c, "x % c": lambda x: x % c, "x ^ c": lambda x: x ^ c}
    pairs = {
        "x + y": torch.add,
        "x - y": torch.sub,
        "x * y": torch.mul,
        "(x + y) - y": lambda x, y: (x + y) - y,
        "x * x - y * y": lambda x, y: x * x - y * y,
        "x * y - y * x": lambda x, y: x * y - y * x,
        "x - y < 0": lambda x, y: x - y < 0,
        "~(x < y)": lambda x, y: ~(x < y),
        "x >= y": torch.ge,
        "x != y": torch.ne,
        "where(x > y, x, y)": lambda x, y: torch.where(x > y, x, y),
    } | ({"x / y": torch.div} if real else {"x & y": torch.bitwise_and})
    extremes = {"relu": torch.relu, "clamp": lambda x: x.clamp(0, 1), "sign": torch.sign}
    choice = draw.random()
    if choice < 0.45:
        name = draw.choice(list(exact))
        graph.add(f"{name}, c={c}", exact[name], x)
    elif choice < 0.8:
        name = draw.choice(list(pairs))
        graph.add(name, pairs[name], x, graph.partner(x))
    elif choice < 0.92:
        name = draw.choice(list(extremes))
        graph.add(name, extremes[name], x, signs_zeros=False)
    else:
        function = draw.choice([torch.maximum, torch.minimum])
        graph.add(function.__name__, function, x, graph.partner(x), signs_zeros=False)


def activation(graph):
    def with_operand(result, x):
        """These are `x` times a factor that is exact only to a part of 1."""
        return result.abs() + x.abs().clamp(max=10)

    functions = [torch.exp, torch.tanh, torch.erf, torch.sigmoid, torch.log, torch.sqrt, F.silu]
    functions += [torch.rsqrt, torch.sin, F.leaky_relu, F.softplus, F.elu, F.hardsigmoid]
    gated = {"gelu": F.gelu, "tanh gelu": lambda x: F.gelu(x, approximate="tanh")}
    name = graph.draw.choice([*gated, None, None, None, None, None])
    function = gated.get(name) or graph.draw.choice(functions)
    terms = with_operand if name or function in (F.elu, F.hardsigmoid) else own_size
    x = graph.pick(graph.float)
    if name:  # PyTorch's own kernels disagree about infinity, and about numbers near it
        graph.add("clamp", lambda x: x.clamp(-1e30, 1e30), x, signs_zeros=False)
        x = graph.latest
    graph.add(name or function.__name__, function, x, terms=terms)


def mask(graph):
    m = graph.pick(torch.bool)
    fill = graph.draw.choice([0.0, -math.inf, -1e4, math.nan])
    choice = graph.draw.randrange(6)
    if choice < 2:
        function = graph.draw.choice([torch.logical_and, torch.logical_or, torch.logical_xor])
        graph.add(function.__name__, lambda a, b: ~function(a, b), m, graph.partner(m))
    elif choice == 2:
        graph.add(
            "where", torch.where, m, graph.partner(m, graph.float), graph.partner(m, graph.float)
        )
    elif choice == 3:
        graph.add("x * m", torch.mul, graph.partner(m, graph.float), m)
    else:
        x = graph.partner(m, graph.float)
        graph.add(f"fill {fill}", lambda x, m: x.expand(m.shape).masked_fill(m, fill), x, m)


def view(graph):
    x = graph.pick()
    a, b, n = graph.axis(x), graph.axis(x), graph.draw.randint(1, 3)
    length = graph.values[x].shape[a]
    functions = {
        "transpose": lambda x: x.transpose(a, b),
        "rows": lambda x: x.reshape(-1, length),
        "reversed shape": lambda x: x.reshape(x.shape[::-1]),
        "slice": lambda x: x.movedim(a, 0)[length // 3 :: n].movedim(0, a),
        "flip": lambda x: x.flip(a),
        "expand": lambda x: x.narrow(a, length - 1, 1).expand_as(x),
        "pad": lambda x: F.pad(x, (n, n - 1), value=n - 1),
        "roll": lambda x: x.roll(n, a),
        "stack": lambda x: torch.stack(x.unbind(a)[:70][::-1], b),
    }
    name = graph.draw.choice([*functions, "cat", "cat"])
    if name == "cat":
        y = graph.partner(x)
        graph.add(f"cat {a}", lambda x, y: torch.cat([x, y.expand_as(x), x][: n + 1], a), x, y)
    else:
        graph.add(f"{name} {a} {b} {n}", functions[name], x)


def reduction(graph):
    x = graph.pick()
    axis, keep = graph.axis(x), graph.draw.random() < 0.7
    if not graph.values[x].is_floating_point():
        function = graph.draw.choice([torch.sum, torch.amax, torch.any])
        graph.add(f"{function.__name__} {axis}", lambda x: function(x, axis, keep), x)
        return
    function = graph.draw.choice([torch.sum, torch.mean, torch.amax, torch.amin, torch.argmax])

    def reduce(x):
        return function(x, axis, keep)

    def terms(_, x):
        # The sum, not the mean, shows where the total may overflow.
        return x.abs().sum(axis, keep) / (x.shape[axis] if function is torch.mean else 1)

    sums = function in (torch.sum, torch.mean)
    options = {"terms": terms} if sums else {"signs_zeros": False}
    graph.add(f"{function.__name__} {axis}", reduce, x, **options)


def norm(graph):
    kind = graph.draw.choice(["layer", "layer", "group", "rms", "softmax", "log_softmax", "var"])
    x = graph.image() if kind == "group" else graph.pick(graph.float)
    shape, axis, eps = graph.values[x].shape, graph.axis(x), graph.draw.choice([1e-5, 1e-12])
    scale, shift = graph.normal(shape[-1]), graph.normal(shape[-1])
    groups = math.gcd(shape[1], graph.draw.choice([1, 2, 8, 96])) if kind == "group" else 1

    def condition(rows):
        """How much a norm magnifies the rounding of the mean. Equal numbers have an exact one."""
        rows = rows.double()
        deviation = rows.var(-1, correction=0, keepdim=True)
        largest = rows.abs().amax(-1, keepdim=True)
        factor = (largest * (deviation + eps).rsqrt()).where(deviation > 0, 0) + 1
        return factor.where(largest < 1e17, math.inf).expand_as(rows)

    def grouped(x):
        """PyTorch's own kernel makes rounding noise of a group of equal numbers."""
        if torch.compiler.is_exporting():
            return F.group_norm(x, groups, eps=eps)
        rows = x.reshape(len(x), groups, -1)
        return F.layer_norm(rows, rows.shape[-1:], eps=eps).reshape(x.shape)

    def within_range(x):
        return torch.where(x.abs().amax(-1, keepdim=True) < 1e17, 1, math.inf)

    def exponent(x):
        return (x - x.amax(axis, keepdim=True)).abs().nan_to_num(0, 0).clamp(max=100) + 4

    if kind == "group" and graph.values[x][0].numel() == groups:
        return
    function, terms = {
        "layer": (
            lambda x: F.layer_norm(x, shape[-1:], scale, shift, eps),
            lambda y, x: condition(x) * ((y - shift).abs() + scale.abs()) + shift.abs(),
        ),
        "group": (
            grouped,
            lambda y, x: condition(x.reshape(len(x), groups, -1)).reshape(x.shape) * (1 + y.abs()),
        ),
        "rms": (
            lambda x: F.rms_norm(x, shape[-1:], scale, eps),
            lambda y, x: y.abs() * within_range(x),
        ),
        "softmax": (lambda x: x.softmax(axis), lambda y, x: y * exponent(x)),
        "log_softmax": (lambda x: x.log_softmax(axis), lambda y, _: y.abs() + 4),
        "var": (
            lambda x: x.var(-1, correction=0, keepdim=True),
            lambda y, x: (y + graph.NOISE * (y > 0) * x.square().amax(-1, True)) * within_range(x),
        ),
    }[kind]
    graph.add(f"{kind} {axis} {groups} {eps}", function, x, terms=terms)


def product(graph):
    x = graph.pick(graph.float)
    shape, columns = graph.values[x].shape, graph.size(80)
    choice = graph.draw.randrange(4) if len(shape) > 1 else 0
    if choice < 2:
        weight, bias = (
            graph.normal(columns, shape[-1]) / math.sqrt(shape[-1]),
            graph.normal(columns),
        )
        terms = on_magnitudes(lambda x: F.linear(x, weight.abs(), bias.abs()))
        graph.add(f"linear {columns}", lambda x: F.linear(x, weight, bias), x, terms=terms)
        return
    y = graph.partner(x)

    def scores(x, y):
        return x @ y.expand_as(x).mT

    before = len(graph.values)
    graph.add("x @ y.mT", scores, x, y, terms=on_magnitudes(scores))
    if choice == 3 and len(graph.values) > before:  # attention, which the lowering has to find
        if graph.draw.random() < 0.5:
            hidden = graph.input(graph.values[-1].shape[-1:], torch.bool)
            graph.add("mask", lambda x, m: x.masked_fill(m, -1e4), graph.latest, hidden)
        graph.add("softmax", lambda x: x.softmax(-1), graph.latest, terms=lambda y, _: 30 * y)
        graph.add("mix", torch.matmul, graph.latest, x, terms=on_magnitudes(torch.matmul))


def convolution(graph):
    x, draw = graph.image(), graph.draw
    channels, *image = graph.values[x].shape[1:]
    groups = draw.choice([1, 1, 1, channels, channels, math.gcd(channels, draw.choice([2, 4, 8]))])
    outputs = channels if groups == channels > 1 else groups * graph.size(40 // groups)
    kernel = draw.choice([(1, 1), (3, 3), (3, 3), (draw.randint(1, 4), draw.randint(1, 4))])
    stride, dilation = draw.choice([1, 1, 1, 2, 3]), draw.choice([1, 1, 1, 2])
    reach = [dilation * (size - 1) + 1 for size in kernel]
    padding = [
        max(draw.choice([0, far // 2]), math.ceil((far - size) / 2))
        for far, size in zip(reach, image, strict=True)
    ]
    weight, bias = graph.normal(outputs, channels // groups, *kernel), graph.normal(outputs)
    weight /= math.sqrt(weight[0].numel())
    options = stride, padding, dilation, groups

    def terms(_, x):
        sizes = F.conv2d(x.abs(), weight.abs(), bias.abs(), *options)
        # Winograd's rounding is that of the largest terms in a tile, of up to 4 x 4 pixels.
        nearby = F.max_pool2d(sizes.nan_to_num(0, 0), 7, 1, 3)
        return torch.maximum(sizes, nearby) if kernel == (3, 3) else sizes

    name = f"conv {kernel} {options}"
    graph.add(name, lambda x: F.conv2d(x, weight, bias, *options), x, terms=terms)


def pooling(graph):
    x, draw = graph.image(), graph.draw
    size = min(draw.randint(2, 3), *graph.values[x].shape[2:])
    options = size, draw.randint(1, 2), draw.randint(0, size // 2)
    if draw.random() < 0.4:
        graph.add(f"max pool {options}", lambda x: F.max_pool2d(x, *options), x, signs_zeros=False)
        return
    counts = draw.randint(1, 4), draw.randint(1, 4)
    name, function = draw.choice(
        [
            (f"mean pool {options}", lambda x: F.avg_pool2d(x, *options)),
            (f"adaptive pool {counts}", lambda x: F.adaptive_avg_pool2d(x, counts)),
        ]
    )
    graph.add(name, function, x, terms=lambda _, x: function(x.abs() * 200) / 200)


MIXES = [
    [elementwise] * 6 + [mask],
    [elementwise] * 3 + [activation] * 3 + [mask, view],
    [elementwise, elementwise, activation, mask, view, reduction, norm, norm, product, product],
    [elementwise, activation, convolution, convolution, convolution, pooling, norm, view],
    [elementwise, activation, mask, view, reduction, norm, product, convolution, pooling],
]
