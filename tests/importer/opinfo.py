"""Runs the importer on PyTorch's own OpInfo samples, and fails on a wrong answer or a crash.

The import stage's own check is off, so that a faulty converter shows here and is not just caught.
"""

import argparse
import logging
import random
import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import tunemill
from tunemill.compile.stage import extract_and_compile
from tunemill.config.target import TargetConfig
from tunemill.errors import ModelError
from tunemill.importer.check import HALVES, difference
from tunemill.importer.converters import CONVERTERS
from tunemill.importer.stage import import_module
from tunemill.runtime.tensors import to_torch
from tunemill.targets.resolve import resolve_target

KINDS = ("converted", "left to PyTorch", "refused", "crashed", "wrong")
CONVERTED, FALLBACK, REFUSED, CRASHED, WRONG = KINDS
DTYPES = ("float32", "int64", "bool", "bfloat16", "float64", "uint8")
BATCH = 24

# Composite operators that models use, which reach the converters through decompositions.
COMPOSITES = {
    *("__getitem__", "addmv", "all", "baddbmm", "einsum", "floor_divide", "lerp", "log_softmax"),
    *("logsumexp", "masked_fill", "native_batch_norm", "roll", "rsub", "softmax", "split"),
    *("stack", "std", "to", "tril", "true_divide", "unbind"),
}
LAYERS = ("conv", "pool", "_norm", "interpolate", "pad", "attention", "pixel_", "softplus", "prelu")
# Their results are random or uninitialized, or depend on the order of writes.
NOT_COMPARABLE = ("rand", "empty", "dropout", "fractional", "multi_head", "resize", "unpool")


def operators():
    """The core ATen operators, those that have a converter, and the composites above."""
    names = {operator.overloadpacket.__name__ for operator in CONVERTERS} | COMPOSITES

    def is_core(name):
        packet = getattr(torch.ops.aten, name, None)
        overloads = packet.overloads() if hasattr(packet, "overloads") else ()
        return any(torch.Tag.core in getattr(packet, each).tags for each in overloads)

    def wanted(info):
        name = info.name.removeprefix("nn.functional.")
        is_layer = name != info.name and any(part in name for part in LAYERS)
        comparable = not any(part in name for part in NOT_COMPARABLE)
        return comparable and (name in names or is_core(name) or is_layer)

    return [info for info in op_db if wanted(info)]


class Sample(torch.nn.Module):
    """With `as_weights`, only the first tensor is an input, as in a layer."""

    def __init__(self, info, sample, as_weights):
        super().__init__()
        self.name, self.operator = info.name, info.op
        self.label = f"{info.full_name}: {sample.summary()}"
        self.leaves, self.spec = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        places = [i for i, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor)]
        self.places = places[:1] if as_weights else places
        self.inputs = [
            self.leaves[i].clone(memory_format=torch.contiguous_format) for i in self.places
        ]
        for place in places:
            self.register_buffer(f"leaf{place}", self.leaves[place].clone())
            self.leaves[place] = None

    def forward(self, *inputs):
        given = dict(zip(self.places, inputs, strict=True))
        leaves = [
            given.get(i, getattr(self, f"leaf{i}", leaf)) for i, leaf in enumerate(self.leaves)
        ]
        args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        results = pytree.tree_leaves(self.operator(*args, **kwargs))
        return [result for result in results if isinstance(result, torch.Tensor)]


class Batch(torch.nn.Module):
    """Many samples as one model, since tracing and building have a high fixed cost."""

    def __init__(self, samples):
        super().__init__()
        self.samples = torch.nn.ModuleList(samples)

    def forward(self, *inputs):
        remaining = iter(inputs)
        return [sample(*(next(remaining) for _ in sample.places)) for sample in self.samples]


def draw_samples(infos, dtype, rng, limit=None):
    for info in infos:
        if dtype not in info.supported_dtypes("cpu"):
            continue
        torch.manual_seed(rng.randrange(2**31))
        drawn = list(info.sample_inputs("cpu", dtype, set_seed=False))
        for sample in rng.sample(drawn, min(limit or len(drawn), len(drawn))):
            is_random = sample.kwargs.get("dropout_p", 0) > 0
            if not is_random:
                yield Sample(info, sample, as_weights=rng.random() < 0.5)


@dataclass(frozen=True)
class SampleResult:
    sample: str
    kind: str
    detail: str = ""


def judge(samples, target):
    """Yields a result for each sample."""
    for start in range(0, len(samples), BATCH):
        yield from _judge_together(samples[start : start + BATCH], target)


def _judge_together(samples, target):
    model = Batch(samples)
    inputs = [tensor for sample in samples for tensor in sample.inputs]
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        imported, bundle = Path(folder, "imported"), Path(folder, "bundle")
        expected = None
        try:
            expected = model(*(tensor.clone() for tensor in inputs))
            program = import_module(model, inputs, imported, check=False)
            extract_and_compile(imported, target, None, "auto", bundle)
            # Without a tensor among the inputs, a bundle answers in NumPy.
            actual = pytree.tree_map_only(np.ndarray, to_torch, tunemill.load(bundle)(*inputs))
        except Exception as error:  # Halving finds the sample at fault.
            if len(samples) == 1:
                is_invalid = expected is None  # PyTorch itself raises
                kind = REFUSED if is_invalid or isinstance(error, ModelError) else CRASHED
                yield SampleResult(samples[0].label, kind, f"{type(error).__name__}: {error}"[:300])
                return
            yield from _judge_together(samples[: len(samples) // 2], target)
            yield from _judge_together(samples[len(samples) // 2 :], target)
            return
    for index, sample in enumerate(samples):
        problem = _first_difference(actual[index], expected[index])
        if problem and any(each.dtype in HALVES for each in sample.inputs):
            # Some of PyTorch's operators round every partial sum to half precision. An answer
            # that differs from theirs is right if it is the one that PyTorch gives in float32.
            finer = sample.float()(*(x.float() if x.dtype in HALVES else x for x in sample.inputs))
            rounded = [fine.to(own.dtype) for fine, own in zip(finer, expected[index], strict=True)]
            problem = problem if _first_difference(actual[index], rounded) else None
        left = [each for each in program.fallbacks if each.module.endswith(f"samples.{index}")]
        if problem:
            yield SampleResult(sample.label, WRONG, problem)
        elif left:
            yield SampleResult(sample.label, FALLBACK, f"{left[0].operator}: {left[0].reason}")
        else:
            yield SampleResult(sample.label, CONVERTED)


def _first_difference(actual, expected):
    pairs = zip(actual, expected, strict=True)
    return next(filter(None, (difference(got, want) for got, want in pairs)), None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="OpInfo names (default: all that apply)")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--limit", type=int, help="samples per operator and dtype (default: all)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="also list what stays in PyTorch")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)

    target = resolve_target(TargetConfig())
    faults = 0
    for dtype in options.dtypes:
        rng = random.Random(options.seed)
        # All are drawn, so that an operator gets the same samples alone as in the whole run.
        drawn = draw_samples(operators(), getattr(torch, dtype), rng, options.limit)
        samples = [each for each in drawn if not options.names or each.name in options.names]
        counts = Counter()
        for outcome in judge(samples, target):
            counts[outcome.kind] += 1
            if outcome.detail and (options.verbose or outcome.kind != FALLBACK):
                print(f"{outcome.kind}: {outcome.sample}\n    {outcome.detail}", flush=True)
        totals = ", ".join(f"{counts[kind]} {kind}" for kind in KINDS)
        print(f"{dtype}, {len(samples)} samples: {totals}", flush=True)
        faults += counts[WRONG] + counts[CRASHED]
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
