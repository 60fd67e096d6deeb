"""A target as resolved on the machine that times it."""

from typing import Any, Literal

from tunemill.support.records import Record, Value

Space = Literal["auto", "stock"]


class Cpu(Value):
    """What the design spaces know of a processor."""

    vector_bytes: int
    vector_registers: int
    threads: int


class Target(Record):
    FORMAT = "tunemill-target"

    name: str
    tvm: dict[str, Any]
    """A mapping that `tvm.target.Target` accepts."""
    threads: int
    cpu: Cpu | None
    """None where we have no design spaces, as on a GPU."""
    features: tuple[str, ...]
    """The instruction sets that code built for this target may use, by LLVM's names."""
    processor: str
    tvm_version: str
