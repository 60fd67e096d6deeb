"""A target as resolved on the machine that times it."""

from typing import Any, Literal

from pydantic import model_validator

from tunemill.support.records import Record, Value

Space = Literal["auto", "stock"]


class Cache(Value):
    bytes: int
    cores: int
    """How many physical cores share it."""


TYPICAL_CACHES = (Cache(bytes=32 << 10, cores=1), Cache(bytes=1 << 20, cores=1))
"""Assumed of a processor that cannot be asked, and of every one in a version 1 record."""


class Cpu(Value):
    """What the design spaces know of a processor."""

    vector_bytes: int
    vector_registers: int
    threads: int
    features: tuple[str, ...] = ()
    """All that LLVM enables for it, including those that `Target.features` cannot check."""
    caches: tuple[Cache, ...] = TYPICAL_CACHES
    """The data caches, from the first level."""

    @property
    def lanes(self) -> int:
        """How many 32-bit values a vector holds."""
        return self.vector_bytes // 4

    @property
    def l1_bytes(self) -> int:
        return self.caches[0].bytes // self.caches[0].cores

    @property
    def l2_bytes(self) -> int:
        """One core's share."""
        return self.caches[1].bytes // self.caches[1].cores


class Target(Record):
    FORMAT = "tunemill-target"
    VERSION = 2

    name: str
    tvm: dict[str, Any]
    """A mapping that `tvm.target.Target` accepts."""
    threads: int
    cpu: Cpu | None
    """None for a GPU."""
    features: tuple[str, ...]
    """The instruction sets that a machine needs to run this target's code, by LLVM's names."""
    processor: str
    tvm_version: str

    @property
    def is_gpu(self) -> bool:
        return self.cpu is None

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, fields: Any) -> Any:
        """Version 1 has no `cpu.features`. Not in `UPGRADES`, as other records hold targets too."""
        if isinstance(fields, dict) and isinstance(cpu := fields.get("cpu"), dict):
            return fields | {"cpu": {"features": fields.get("features", ())} | cpu}
        return fields
