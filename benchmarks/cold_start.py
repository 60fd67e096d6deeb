"""A new environment for serving: its size, and the time and memory up to the first answer.

It reads the results of a run of serving.yaml, and installs tunemill-runtime and ONNX Runtime, each
into an environment of its own.
"""

import statistics
import subprocess
import tempfile
import time
import venv
from importlib.metadata import version
from pathlib import Path

import numpy as np
import typer

from tunemill.benchmark.runners.base import MEGABYTE, RunnerSpec, size_of
from tunemill.benchmark.runners.onnx_file import input_name, onnx_file
from tunemill.benchmark.serving.deployment import Concurrency
from tunemill.benchmark.serving.runtimes import onnx_runtime
from tunemill.bundle.manifest import MANIFEST_FILE, BundleManifest
from tunemill.cli.tables import print_rows
from tunemill.paths import Layout
from tunemill.timing.rotation import rotate

ROUNDS = 15
PROGRAM = """
import sys
import numpy as np
file, threads, inputs = sys.argv[1], int(sys.argv[2]), dict(np.load("inputs.npz"))
{call}
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0], flush=True)
"""
TUNEMILL = """
import tunemill
tunemill.load(file, threads).run(list(inputs.values()))
"""
ONNX_RUNTIME = """
import onnxruntime as ort
options = ort.SessionOptions()
options.intra_op_num_threads = threads
if "optimized" in file:
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
ort.InferenceSession(file, options).run(None, inputs)
"""


def main(model: str = "resnet18", results: Path = Path("results/serving")) -> None:
    layout = Layout(results.absolute())
    bundle = layout.bundle("host", model)
    target = BundleManifest.read(bundle / MANIFEST_FILE).target
    with tempfile.TemporaryDirectory() as folder:
        scratch, export = Path(folder), layout.export(model)
        spec = RunnerSpec(runner="tvm", export=export, bundle=None, target=target, scratch=scratch)
        inputs = {input_name(at): array for at, array in enumerate(spec.inputs)}
        np.savez(scratch / "inputs.npz", **inputs)
        plain, optimized = onnx_file(spec), scratch / "optimized.onnx"
        onnx_runtime.load(Concurrency(1, target.threads), plain, optimized, list(inputs))
        ours = install(scratch / "ours", str(Path(__file__).absolute().parents[1] / "serving"))
        theirs = install(scratch / "theirs", f"onnxruntime=={version('onnxruntime')}")
        cases = {
            "tunemill": (ours, TUNEMILL, bundle),
            "ONNX Runtime": (theirs, ONNX_RUNTIME, plain),
            "ONNX Runtime, optimized offline": (theirs, ONNX_RUNTIME, optimized),
        }
        turns = rotate(cases, ROUNDS, lambda name, _: start(*cases[name], target.threads))
        rows = [
            {
                "runtime": name,
                "environment, MB": size_of(cases[name][0].rglob("*")) / MEGABYTE,
                "first answer, ms": statistics.median(ms for ms, _ in each),
                "peak memory, MB": statistics.median(peak for _, peak in each) / MEGABYTE,
            }
            for name, each in turns.items()
        ]
    print_rows(rows, False, f"From a new process to {model}'s first answer")


def install(environment: Path, package: str) -> Path:
    venv.create(environment, with_pip=True, symlinks=True)
    subprocess.run([environment / "bin/pip", "install", "--quiet", package], check=True)
    return environment


def start(environment: Path, call: str, file: Path, threads: int) -> tuple[float, int]:
    """The milliseconds and the peak resident bytes."""
    command = [environment / "bin/python", "-I", "-c", PROGRAM.format(call=call), file, threads]
    started = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, cwd=environment.parent
    ) as process:
        kibibytes = int(process.stdout.readline())
        return (time.perf_counter() - started) * 1000, kibibytes * 1024


if __name__ == "__main__":
    typer.run(main)
