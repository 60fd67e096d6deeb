"""Which number types a processor multiplies in, and which one a model or a bundle uses."""

from collections.abc import Collection, Iterable
from pathlib import Path

from tunemill.bundle.structure import Signature
from tunemill.extract.calibration import CALIBRATION_FILE, Calibration, LayerChoice

_LOWEST_FIRST = ("int8", "bfloat16", "float16", "float32", "float64")
_INSTRUCTIONS = {"bfloat16": {"avx512bf16", "bf16"}, "int8": {"avx512vnni", "avxvnni", "dotprod"}}
"""The dot products of each type, by LLVM's names."""


def has_instruction(features: Collection[str], precision: str) -> bool:
    return precision not in _INSTRUCTIONS or not _INSTRUCTIONS[precision].isdisjoint(features)


def lowest_first(types: Iterable[str | None]) -> list[str]:
    found = set(types)
    return [each for each in _LOWEST_FIRST if each in found]


def own_precision(signature: Signature) -> str:
    """The type of the PyTorch model itself, as its inputs and outputs show it."""
    types = lowest_first(each.dtype for each in (*signature.inputs, *signature.outputs))
    return next((each for each in types if "float" in each), "float32")


def bundle_layers(bundle: Path) -> dict[str, LayerChoice]:
    """Empty for a bundle that was not calibrated."""
    file = bundle / CALIBRATION_FILE
    return Calibration.read(file).layers if file.exists() else {}


def reduced_precision(bundle: Path) -> str | None:
    """The lowest type below float32 that a layer of the bundle stores or multiplies."""
    types = {layer.type.removesuffix(" weights") for layer in bundle_layers(bundle).values()}
    return next(iter(lowest_first(types - {"float32"})), None)
