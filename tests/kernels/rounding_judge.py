"""Judges the answers to a graph from `random_graphs.py`.

The judge has no tolerance of its own. It runs the graph in PyTorch several more times, each time
disturbing the result of every operator that may round in its own way, and allows what that does to
each element of the outputs. So a chain of exact operators must match to the bit, and a comparison
that rounding could turn is not judged.
"""

import math

import torch

SPREAD_FACTOR = 8
DISTURBED_PAIRS = 5


def disturbed(graph, inputs, pair, sign):
    """The two runs of a pair are disturbed in opposite directions. In the first pair all elements
    move alike, so that equal numbers stay equal."""
    generator = torch.Generator().manual_seed(pair)

    def disturb(operator, result, operands):
        if not result.is_floating_point() or (operator.terms is None and operator.signs_zeros):
            return result
        shape = result.shape if pair else ()
        sides = (torch.randint(2, shape, generator=generator) * 2 - 1) * sign
        result = torch.where(result == 0, 0.0 * sides.to(result.dtype), result)
        if operator.terms is None:
            return result
        limits = torch.finfo(result.dtype)
        terms = operator.terms(result, *operands).to(result.dtype)
        noise = terms * graph.NOISE * limits.eps / torch.finfo(torch.float32).eps
        # Results below the least normal number may be rounded to zero.
        noise = noise + 4 * limits.tiny * (result != 0)
        noise = noise * sides * (1 + torch.rand(shape, generator=generator))
        moved = torch.where(result.isfinite() & (noise != 0), result + noise, result)
        # Finite terms that overflow may give any number, by the order in which they are added.
        overflows = ~terms.isfinite() & result.isfinite()
        if any((x.abs() > limits.max / 1e22).logical_and(x.isfinite()).any() for x in operands):
            overflows = ~terms.isfinite() | (terms > limits.max / 100)
        anything = [0, math.nan, sign * math.inf, sign * 1e20, sign * 0.5][pair]
        return torch.where(overflows, anything, moved)

    return graph(*inputs, disturb=disturb)


def references(graph, inputs):
    """PyTorch's answers, and then the disturbed ones."""
    runs = [disturbed(graph, inputs, p, sign) for p in range(DISTURBED_PAIRS) for sign in (1, -1)]
    return [graph(*inputs), *runs]


def judge(graph, references, outputs):
    """What is wrong with the outputs, or None; and how many of their elements were judged."""
    judged = 0
    for number, got, want, *others in zip(graph.results, outputs, *references, strict=True):
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return f"v{number} is {got.dtype} {got.shape}", judged
        others = torch.stack(others)
        steady, right = same(others, want).all(0), same(got, want)
        if want.is_floating_point():
            moves = others.isfinite().all(0) & want.isfinite() & ~steady
            spread = (others.double() - want).abs().amax(0)
            right |= moves & ((got.double() - want).abs() <= SPREAD_FACTOR * spread)
            steady |= moves
        judged += int(steady.sum())
        if (wrong := steady & ~right).any():
            at = tuple(wrong.nonzero()[0].tolist())
            problem = f"{int(wrong.sum())} of {wrong.numel()} elements of v{number} are wrong"
            return f"{problem}: at {at}, {got[at].item()} should be {want[at].item()}", judged
    return None, judged


def same(a, b):
    if not a.is_floating_point():
        return a == b
    return ((a == b) & (a.signbit() == b.signbit())) | (a.isnan() & b.isnan())
