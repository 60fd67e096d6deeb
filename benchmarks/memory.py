"""The memory that a process needs, above its imports, to load a model and run it.

It reads the results of an earlier run, and gives every model and runtime a fresh process. With
`--callers`, it shows instead whether memory grows while that many threads call one bundle.
"""

import re
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from tunemill.accuracy.gate import compare
from tunemill.benchmark.runners.base import RunnerSpec
from tunemill.benchmark.runners.onnx_file import onnx_file
from tunemill.benchmark.runners.onnx_runtime import SessionEngine, import_onnxruntime
from tunemill.bundle.manifest import MANIFEST_FILE, BundleManifest
from tunemill.cli.tables import JsonOption, print_rows
from tunemill.errors import TunemillError
from tunemill.export.exported import Exported
from tunemill.paths import Layout

CALLS = 10
CALLS_UNDER_LOAD = 1000


def main(
    results: Annotated[Path, typer.Argument()] = Path("results/bench"),
    target: str = "host",
    callers: Annotated[int, typer.Option(help="Threads that make 1,000 calls each.")] = 0,
    as_json: JsonOption = False,
) -> None:
    layout = Layout(results)
    bundles = sorted(path.parent for path in layout.bundle(target, "").glob(f"*/{MANIFEST_FILE}"))
    if not bundles:
        raise TunemillError(f"{results} has no bundle for {target}; run `make bench` first")
    rows = []
    for bundle in bundles:
        with tempfile.TemporaryDirectory() as scratch:
            spec = RunnerSpec(
                runner="onnxruntime",
                export=layout.export(bundle.name),
                bundle=bundle,
                target=BundleManifest.read(bundle / MANIFEST_FILE).target,
                scratch=Path(scratch),
            )
            if callers:
                rows.append({"model": bundle.name} | in_new_process(under_load, spec, callers))
                continue
            ours = in_new_process(bundle_memory, spec)
            theirs = in_new_process(onnx_runtime_memory, spec, in_new_process(onnx_file, spec))
        rows.append(
            {"model": bundle.name}
            | {f"tvm {name}": size for name, size in ours.items()}
            | {f"onnxruntime {name}": size for name, size in theirs.items()}
        )
    print_rows(rows, as_json, "Resident memory" + " above the imports" * (not callers) + ", MiB")


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def bundle_memory(spec: RunnerSpec) -> dict[str, float]:
    import tunemill.runtime.model  # `load` would import it on the clock

    def load(inputs: list[np.ndarray]) -> Callable[[], Any]:
        assert spec.bundle is not None
        model = tunemill.load(spec.bundle)
        return lambda: model.run(inputs)

    return growth(spec, load)


def under_load(spec: RunnerSpec, callers: int) -> dict[str, float]:
    """Each thread goes round the export's cases from its own start, and checks every answer."""
    import tunemill

    assert spec.bundle is not None
    model, cases = tunemill.load(spec.bundle, threads=1), Exported(spec.export).arrays()
    marks: list[float] = []
    together = threading.Barrier(callers, lambda: marks.append(status("VmRSS")))

    def call(start: int) -> int:
        wrong = 0
        for number in range(1, CALLS_UNDER_LOAD + 1):
            case = cases[(start + number) % len(cases)]
            wrong += not compare(model.run(case.inputs), case.outputs, case.exact).passed
            if number in (CALLS_UNDER_LOAD // 10, CALLS_UNDER_LOAD):
                together.wait()
        return wrong

    with ThreadPoolExecutor(callers) as pool:
        wrong = sum(pool.map(call, range(callers)))
    return {"after a tenth": marks[0], "at the end": marks[1], "wrong answers": wrong}


def onnx_runtime_memory(spec: RunnerSpec, path: Path) -> dict[str, float]:
    import_onnxruntime()
    return growth(spec, lambda inputs: SessionEngine(path, spec).bind(inputs))


def growth(
    spec: RunnerSpec, load: Callable[[list[np.ndarray]], Callable[[], Any]]
) -> dict[str, float]:
    inputs = [np.array(array) for array in Exported(spec.export).arrays()[0].inputs]
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    before = status("VmRSS")
    call = load(inputs)
    for _ in range(CALLS):
        call()
    return {"running": status("VmRSS") - before, "peak": status("VmHWM") - before}


def status(field: str) -> float:
    """In MiB."""
    [kibibytes] = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) / 1024


if __name__ == "__main__":
    try:
        typer.run(main)
    except TunemillError as error:
        sys.exit(f"memory: {error}")
