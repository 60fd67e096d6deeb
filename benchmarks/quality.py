"""What three pretrained models keep of their task's score in int8, beside the int8 peers.

The workflow calibrates and compiles each model. The bundle, the float32 model and the peers are
then scored on examples that neither calibration nor the gate has seen. docs/accuracy.md says what
the folder of data holds.
"""

import csv
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import scipy.stats
import typer
import yaml
from PIL import Image

from tunemill.accuracy.numbers import as_array
from tunemill.benchmark.check import check
from tunemill.benchmark.measurement import read_measurements
from tunemill.benchmark.precision import bundle_layers
from tunemill.benchmark.runners import reduced_settings_of, settings_of
from tunemill.benchmark.runners.base import Engine, RunnerSpec
from tunemill.config.base import suggest
from tunemill.errors import TunemillError
from tunemill.export.exported import Exported
from tunemill.models.sources import SOURCES
from tunemill.outcome import is_made
from tunemill.paths import Layout
from tunemill.pipeline.run import Run
from tunemill.report.terminal import print_table
from tunemill.support import machine
from tunemill.support.text import read_text
from tunemill.targets.target import Target

PEERS = ("onnxruntime", "openvino")
TOKENS = 64
CALIBRATION_STEP = 4
"""Where the data has no split of its own, every fourth example calibrates and is not scored."""

Arrays = Sequence[np.ndarray]


@dataclass(frozen=True)
class Task:
    settings: dict[str, Any]
    """The item of `models:`, but for its data."""
    metric: str
    calibration: Sequence[str] | Sequence[Path]
    scored: Sequence[str] | Sequence[Path]
    reduce: Callable[[Arrays, Arrays], Any]
    """What the score needs of one call's inputs and outputs."""
    score: Callable[[np.ndarray], float]
    """From what `reduce` kept of every call."""


def read_rows(file: Path, delimiter: str, quoting: Any) -> list[list[str]]:
    lines = read_text(file).split("\n")
    return [row for row in csv.reader(lines, delimiter=delimiter, quoting=quoting) if row]


def split(examples: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    scored = [each for at, each in enumerate(examples) if at % CALIBRATION_STEP]
    return list(examples[::CALIBRATION_STEP]), scored


def classification(settings: dict[str, Any], labelled: Sequence[tuple[Any, int]]) -> Task:
    calibration, scored = split(labelled)
    labels = np.array([label for _, label in scored])
    return Task(
        settings,
        "accuracy",
        [example for example, _ in calibration],
        [example for example, _ in scored],
        reduce=lambda inputs, outputs: outputs[0][0].argmax(),
        score=lambda classes: float(np.mean(classes == labels)),
    )


def stsb(data: Path) -> Task:
    dev, test = (
        read_rows(data / f"stsb-{each}.csv", ",", csv.QUOTE_MINIMAL) for each in ("dev", "test")
    )
    scored = list(dict.fromkeys(text for row in test for text in row[:2]))
    position = {text: at for at, text in enumerate(scored)}

    def mean_pooled(inputs: Arrays, outputs: Arrays) -> np.ndarray:
        embedding = outputs[0][0][inputs[1][0] == 1].mean(axis=0)
        return embedding / np.linalg.norm(embedding)

    def spearman(embeddings: np.ndarray) -> float:
        cosines = [embeddings[position[a]] @ embeddings[position[b]] for a, b, _ in test]
        return float(scipy.stats.spearmanr(cosines, [float(row[2]) for row in test]).statistic)

    model = {"model": "huggingface:sentence-transformers/all-MiniLM-L6-v2", "seq_len": TOKENS}
    calibration = [text for row in dev for text in row[:2] if text not in position]
    return Task(model, "Spearman", calibration, scored, mean_pooled, spearman)


def sst2(data: Path) -> Task:
    _, *rows = read_rows(data / "sst2-dev.tsv", "\t", csv.QUOTE_NONE)
    model = "huggingface:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    labelled = [(text.strip(), int(label)) for label, text in rows]
    return classification({"model": model, "seq_len": TOKENS}, labelled)


def imagenet(data: Path) -> Task:
    files = sorted((data / "images").glob("[0-9]*.jpg"))
    if not files:
        raise TunemillError(f"{data / 'images'} holds no NNN.jpg; see docs/accuracy.md")
    return classification({"model": "timm:resnet50.a1_in1k"}, [(f, int(f.stem)) for f in files])


TASKS = {"minilm": stsb, "distilbert": sst2, "resnet50": imagenet}


def main(
    data: Annotated[Path, typer.Argument(help="The folder of STS-B, SST-2 and the images.")],
    only: Annotated[list[str] | None, typer.Option(help="Keep this model. Repeatable.")] = None,
    peers: Annotated[bool, typer.Option(help="Also quantize and score the peers.")] = True,
    metric: Annotated[str, typer.Option(help="The workflow's quality.metric.")] = "cosine",
    keep: Annotated[float, typer.Option(help="The workflow's quality.keep.")] = 0.99,
    results: Path = Path("results/quality"),
) -> None:
    for name in set(only or ()) - TASKS.keys():
        raise TunemillError(f"no model is named {name!r}; {suggest(name, TASKS)}")
    tasks = {name: TASKS[name](data) for name in only or TASKS}
    status = run_workflow(tasks, {"metric": metric, "keep": keep}, results)
    run, rows = Run.read(Layout(results).run), []
    for name, task in tasks.items():
        for row in measure(run, name, task, PEERS if peers else ()):
            print(row, file=sys.stderr)
            rows.append(row)
    print_table(rows, "\nScores in int8")
    raise typer.Exit(status)


def run_workflow(tasks: dict[str, Task], quality: dict[str, Any], results: Path) -> int:
    shared = {"weights": "pretrained", "precision": "int8", "quality": quality}
    models = [
        task.settings
        | shared
        | {"name": name, "data": str(write_data(task, results / "data" / name))}
        for name, task in tasks.items()
    ]
    config = {
        "results": str(results),
        "models": models,
        "tuning": {"trials": 0},
        "benchmark": {"against": [], "seconds": 1, "blocks": 4, "warmup": 1, "serving_seconds": 0},
    }
    file = results / "quality-config.yaml"
    file.write_text(yaml.safe_dump(config, sort_keys=False))
    return subprocess.call([sys.executable, "-P", "-m", "tunemill", "run", "--configfile", file])


def write_data(task: Task, folder: Path) -> Path:
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(parents=True)
    if isinstance(task.calibration[0], Path):
        for file in task.calibration:
            shutil.copy(file, folder)
        return folder
    (folder / "texts.txt").write_text("\n".join(map(str, task.calibration)), encoding="utf-8")
    return folder / "texts.txt"


def measure(run: Run, name: str, task: Task, peers: Sequence[str]) -> Iterator[dict[str, Any]]:
    layout = run.layout
    measured = layout.benchmark(run.machine, "host", name)
    if not is_made(measured):
        raise TunemillError(f"{name} was not compiled and checked; see {layout.root}/logs")
    target, bundle = Target.read(layout.target("host")), layout.bundle("host", name)
    machine.set_threads(target.threads)
    calls = inputs_of(task, Exported(layout.export(name)))

    def score(engine: Engine) -> float:
        kept = [task.reduce(call, list(map(as_array, engine.run(call)))) for call in calls]
        return task.score(np.array(kept))

    def row(runner: str, engine: Engine, verdict: Any) -> dict[str, Any]:
        own = score(engine)
        return {
            "model": name,
            "runner": runner,
            "metric": task.metric,
            "score": f"{own:.4f}",
            "float32": f"{float32:.4f}",
            "kept": f"{own / float32:.2%}",
            "gate": verdict.status,
            "quality": verdict.quality and f"{verdict.quality:.4f}",
        }

    with tempfile.TemporaryDirectory() as scratch:
        spec = RunnerSpec(
            runner="tvm",
            export=layout.export(name),
            bundle=bundle,
            target=target,
            scratch=Path(scratch),
            precision="int8",
            examples_folder=layout.examples(name),
            quality=run.models[name].quality,
        )
        float32 = score(first_engine(spec.changed(runner="eager", bundle=None)))
        [measurement] = read_measurements(measured)
        ours = next(each for each in measurement.rows if each.runner == "tvm")
        share = {"multiplications in int8": f"{int8_share(bundle):.1%}"}
        yield row("tunemill", first_engine(spec), ours) | share
        for peer in peers:
            for setting, engine, verdict in int8_engines(spec.changed(runner=peer, bundle=None)):
                yield row(f"{peer}, {setting}", engine, verdict)


def first_engine(spec: RunnerSpec) -> Engine:
    return next(iter(settings_of(spec).values()))()


def int8_engines(spec: RunnerSpec) -> Iterator[tuple[str, Engine, Any]]:
    """The settings of each series, up to the first that passes the gate, as in the benchmark."""
    for series in reduced_settings_of(spec):
        for setting, build in series.items():
            if (engine := build()).precision != "int8":
                break
            verdict = check(
                engine.run, spec.exported, "auto", None, spec.examples, spec.quality, True
            )
            yield setting, engine, verdict
            if verdict.passed:
                break


def int8_share(bundle: Path) -> float:
    layers = bundle_layers(bundle).values()
    in_int8 = sum(layer.multiplications for layer in layers if layer.type == "int8")
    return in_int8 / sum(layer.multiplications for layer in layers)


def inputs_of(task: Task, exported: Exported) -> list[Arrays]:
    entry, inputs, module = exported.info.entry, exported.info.signature.inputs, exported.module()
    source = SOURCES[entry.source]
    if isinstance(task.scored[0], Path):
        prepare = source.image_transform(entry, module, inputs[0].shape[2:])
        return [[prepare(Image.open(file).convert("RGB")).numpy()[None]] for file in task.scored]
    encoded = source.tokenizer(entry, module)(
        task.scored, max_length=TOKENS, padding="max_length", truncation=True, return_tensors="np"
    )
    return [[encoded[info.name][at : at + 1] for info in inputs] for at in range(len(task.scored))]


if __name__ == "__main__":
    try:
        typer.run(main)
    except TunemillError as error:
        sys.exit(f"quality: {error}")
