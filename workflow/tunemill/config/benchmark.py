"""The `benchmark` section: who to compare with, and how long to measure."""

from typing import Any, Literal

from pydantic import Field, field_validator

from tunemill.config.base import RELAY_IS_GONE, Section
from tunemill.support.records import is_empty

Peer = Literal[
    "eager",
    "inductor",
    "onnxruntime",
    "openvino",
    "torchscript",
    "tvm_untuned",
    "eager:float32",
    "inductor:float32",
    "onnxruntime:float32",
    "openvino:float32",
]
InductorOption = Literal["max_autotune", "cpp_wrapper"]
PEER_PACKAGES = ("onnxruntime", "openvino")
"""The peers that need a package of the same name."""

_REMOVED_EXECUTORS = ("graph", "graph_executor", "relay", "relay_vm", "aot")


def is_peer(runner: str) -> bool:
    """`tvm_untuned` is not a peer, as a fault in the compiler would slow it down as well."""
    return runner not in ("tvm", "tvm_untuned")


def runtime_of(runner: str) -> str:
    """Its name without what follows a colon."""
    return runner.partition(":")[0]


class BenchmarkConfig(Section):
    """How each compiled model is checked and timed."""

    against: tuple[Peer, ...] = ("eager", "onnxruntime")
    """The runners timed beside the tuned model. Speedups are against eager, so it always runs.
    A peer runs at the model's `precision`, or at the nearest type above that it offers and that
    keeps the quality. With `:float32` after its name, it keeps the PyTorch model's own type."""
    inductor_options: tuple[InductorOption, ...] = Field(default=(), exclude_if=is_empty)
    """Inductor compiles a second time with these, and the faster of its two builds is timed."""
    warmup: int = Field(default=5, ge=0, le=100_000)
    """Untimed calls before the first block."""
    repeat: int | None = Field(default=None, ge=1, le=1_000_000)
    """Timed calls per runner. Left out, it follows from `seconds`."""
    seconds: float = Field(default=10, gt=0, le=86_400)
    """Time spent on timing one model, all runners together, unless `repeat` is set."""
    blocks: int = Field(default=24, ge=2, le=1000)
    """How many turns each runner gets, at most. Blocks are the independent samples."""
    serving_seconds: float = Field(default=1, ge=0, le=3600)
    """How long each runner then serves several callers, in a new process whose start-up time and
    memory are measured too. 0 leaves these figures out."""
    callers: int | None = Field(default=None, ge=1, le=1024)
    """Threads that call a runner at once, and share the target's threads. Default: the largest
    count from 2 to 8 that divides those evenly; without one, a caller a thread, and at least 2."""
    metric: Literal["auto", "allclose", "cosine"] = "auto"
    """The rule by which outputs are compared with PyTorch's."""
    executor: Literal["bytecode", "compiled"] = "bytecode"
    """Whether the Relax VM interprets the calls between kernels or runs them as native code. It
    affects only a bundle's library for that VM, `tvm0.so`, which GPU bundles and the recipe for TVM
    and NumPy alone use. A CPU bundle is called and timed through its native library."""
    runner_minutes: float = Field(default=10, gt=0, le=1440)
    """How long a runner may take over one step, such as compiling, before it is a `timeout`."""

    @field_validator("executor", mode="before")
    @classmethod
    def _explain_removed_executors(cls, value: Any) -> Any:
        if isinstance(value, str) and value.lower() in _REMOVED_EXECUTORS:
            raise ValueError(RELAY_IS_GONE)
        return value

    @property
    def runtimes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(runtime_of, self.runners)))

    @property
    def runners(self) -> tuple[str, ...]:
        """Every runner that gets a row, in the order of the tables."""
        return tuple(dict.fromkeys(("tvm", "eager", *self.against)))
