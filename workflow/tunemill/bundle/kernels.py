"""What compile says about each kernel of a bundle: the proof that tuning was applied."""

from tunemill.support.records import Record, Value

KERNELS_FILE = "kernels.json"


class Argument(Value):
    shape: tuple[int, ...]
    dtype: str


class CompiledKernel(Value):
    segment: str
    name: str
    """Its symbol in `<segment>.so`, and its name in the scheduled module `<segment>.tir.json`."""
    task: str
    family: str
    variant: str
    precision: str = "float32"
    """The number type in which it multiplies."""
    calls: int
    flops: int
    tuned: bool
    """Whether a tuning record was applied."""
    arguments: tuple[Argument, ...]
    """The inputs, then the outputs."""
    modules: tuple[str, ...]
    fallback: str = ""
    """If TVM refused its schedule: the error, and which schedule is used instead."""
    replaces: tuple[str, ...] = ()
    """The fused tasks that TVM refused, of which this kernel is a part."""


class KernelList(Record):
    FORMAT = "tunemill-kernels"
    VERSION = 3

    kernels: tuple[CompiledKernel, ...]
