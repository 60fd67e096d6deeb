"""The workflow, run on a live module."""

import inspect
import json
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import nn

import tunemill
from tunemill.api import saving, texts
from tunemill.api.stand_in import compiled_part, stand_in_for, unwrapped
from tunemill.config.base import suggest
from tunemill.config.load import check_config
from tunemill.config.quality import function_in
from tunemill.config.root import Config
from tunemill.config.target import HOST
from tunemill.errors import ModelError, TunemillError
from tunemill.models.calls import as_call, take_apart
from tunemill.models.sources.base import Folders, plain_name
from tunemill.models.sources.pickled import TOKENIZER_FOLDER
from tunemill.paths import Layout
from tunemill.pipeline.command import run_snakemake, snakemake_command
from tunemill.pipeline.progress import progress_on
from tunemill.report.ending import print_ending
from tunemill.support.records import checksum, digest

MODEL_FILE = "model.pt"
DEFAULT_MINUTES = 1


def optimize(
    model: nn.Module,
    inputs: Any,
    *,
    results: str | Path = "results",
    minutes: float | None = None,
    trials: int | None = None,
    threads: int | None = None,
    against: Any = None,
    precision: str = "float32",
    data: Any = None,
    quality: Any = None,
    dynamic: Mapping[str, Any] | None = None,
    name: str | None = None,
    tokenizer: Any = None,
    fallback: bool = False,
    tuning: Mapping[str, Any] | None = None,
    benchmark: Mapping[str, Any] | None = None,
    lock_dir: str | Path | None = None,
    limits: Mapping[str, Any] | None = None,
    **unknown: Any,
) -> nn.Module:
    """Tune the model, check its answers and time it. Returns a module that stands in for it.

    `inputs` are the arguments of one call, as a tuple, a dict or a tensor, or a list of sentences.
    The settings mean what they do in the config; docs/python.md describes them. The result has
    `.bundle`, the folder to deploy, and `.results`, its rows. The model is not changed.

    Raises a `TunemillError` with the reason and the log, if the bundle did not pass.
    """
    _refuse(unknown, precision=precision, threads=threads)
    if minutes is None and trials is None and not {"minutes", "trials"} & set(tuning or ()):
        minutes = DEFAULT_MINUTES
    model = unwrapped(model)
    module = compiled_part(model)
    inputs = [inputs] if isinstance(inputs, str) else inputs
    data = saving.first_items(data)
    needs_tokenizer = saving.are_texts(inputs) or saving.are_texts(data) or _is_text_file(data)
    tokenizer = texts.tokenizer_for(model, tokenizer, needs_tokenizer)
    if saving.are_texts(inputs):
        data = inputs if data is None and precision != "float32" else data
        inputs, ranges = texts.inputs_and_ranges(inputs, tokenizer, module)
        dynamic = ranges if dynamic is None else dynamic
    quality = dict(quality) if isinstance(quality, Mapping) else quality and {"metric": quality}
    metric = quality.pop("metric") if quality and callable(quality.get("metric")) else None

    spec = {"model": "pickle:", "name": name, "precision": precision, "quality": quality}
    settings = {
        "results": Path(results).expanduser().absolute(),
        "models": [spec | {"dynamic": dynamic and dict(dynamic)}],
        "targets": [{"threads": threads}],
        "tuning": _given(tuning, minutes=minutes, trials=trials),
        "benchmark": _given(benchmark, against=[against] if isinstance(against, str) else against),
        "retry_failed": True,
    } | _given(None, limits=limits, lock_dir=lock_dir and Path(lock_dir).expanduser().absolute())
    config = check_config(settings)
    layout = Layout(config.results)
    layout.scratch.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(layout.scratch / "optimize.lock", timeout=0):
            with tempfile.TemporaryDirectory(dir=layout.scratch) as scratch:
                files = _save(Path(scratch), module, inputs, tokenizer, data, metric)
                name = name or _name(module, Path(scratch), config, data)
                shutil.rmtree(layout.source(name), ignore_errors=True)
                layout.source(name).parent.mkdir(exist_ok=True)
                Path(scratch).chmod(layout.scratch.stat().st_mode)
                Path(scratch).rename(layout.source(name))
            _run(_with_files(config, name, files, data), layout)
    except Timeout:
        raise TunemillError(f"another run is using {layout.root}; wait for it to end") from None
    return stand_in_for(model, tunemill.load(layout.bundle(HOST, name)), fallback)


def _refuse(unknown: Mapping[str, Any], **single: Any) -> None:
    for key in unknown:
        known = list(inspect.signature(optimize).parameters)[2:-1]
        raise TunemillError(f"optimize has no setting {key!r}; {suggest(key, known)}")
    for key, value in single.items():
        if isinstance(value, list | tuple):
            raise TunemillError(
                f"optimize makes one bundle; give one `{key}`, or sweep in a config"
            )


def _given(section: Mapping[str, Any] | None, **keys: Any) -> dict[str, Any]:
    return {**(section or {}), **{key: x for key, x in keys.items() if x is not None}}


def _is_text_file(data: Any) -> bool:
    return isinstance(data, str | Path) and str(data).lower().endswith(".txt")


def _save(
    folder: Path, module: nn.Module, inputs: Any, tokenizer: Any, data: Any, metric: Any
) -> dict[str, str]:
    """Returns the names of the files that hold live `data` and a live `metric`."""
    call = as_call(module, inputs)
    try:
        inspect.signature(module.forward).bind(*call.args, **call.kwargs)
    except TypeError as error:
        raise TunemillError(f"the inputs do not fit forward: {error}; correct them") from None
    tensors, rebuild = take_apart(call)
    call = rebuild([tensor.detach().cpu().clone() for tensor in tensors])
    if any(each.is_meta for each in module.parameters()):
        raise TunemillError("the model has weights on the meta device; load them all first")
    saving.save((module, call.args, call.kwargs), folder / MODEL_FILE, "the model")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder / TOKENIZER_FOLDER)
    files = {}
    if data is not None and not isinstance(data, str | Path):
        files["data"] = saving.save_data(data, folder).name
    if metric is not None:
        files["metric"] = saving.save_function(metric, folder, "metric").name
    return files


def _name(module: nn.Module, folder: Path, config: Config, data: Any) -> str:
    """Two models of one class, or one model at two precisions, must not share a bundle's folder."""
    files = [checksum(file) for file in sorted(folder.rglob("*")) if file.is_file()]
    settings = config.model_dump(mode="json", include={"models", "targets"})
    content = [files, settings, str(data) if isinstance(data, str | Path) else None]
    return f"{plain_name(type(module).__name__[:48])}-{digest(json.dumps(content).encode())[:6]}"


def _with_files(config: Config, name: str, files: Mapping[str, str], data: Any) -> dict[str, Any]:
    """The jobs run in the results folder, so every path is made absolute."""
    folder = Layout(config.results).source(name)
    settings = config.model_dump(mode="json", exclude_unset=True)
    spec = settings["models"][0]
    spec |= {"model": f"pickle:{folder / MODEL_FILE}", "name": name}
    if file := files.get("data"):
        data = f"path:{folder / file},function:data" if file.endswith(".py") else folder / file
    if data is not None:
        spec["data"] = _absolute(str(data))
    if file := files.get("metric"):
        spec["quality"] = (spec["quality"] or {}) | {
            "metric": f"path:{folder / file},function:metric"
        }
    elif "metric" in (spec["quality"] or ()) and spec["quality"]["metric"].startswith("path:"):
        spec["quality"]["metric"] = _absolute(spec["quality"]["metric"])
    return settings


def _absolute(written: str) -> str:
    try:
        function = function_in(written)
    except ValueError as error:
        raise TunemillError(str(error)) from None
    file = Folders(Path.cwd()).resolve(str(function[0]) if function else written)
    return f"path:{file},function:{function[1]}" if function else str(file)


def _run(settings: dict[str, Any], layout: Layout) -> None:
    # A notebook shows standard error in red.
    stream = sys.stdout if "ipykernel" in sys.modules else sys.stderr
    command = snakemake_command(settings, layout.root)
    with progress_on(stream) as progress:
        ended = run_snakemake(command, layout.root, progress)
    if ended.ending and ended.ending.failures:
        failure = ended.ending.failures[0].failure
        raise ModelError(
            failure.status,
            f"the model did not pass ({failure.status}): {failure.reason}; "
            f"see {layout.root / failure.log}",
        )
    if ended.status or not ended.ending:
        raise TunemillError(ended.reason)
    print_ending(ended.ending, layout.root, stream, "fast = tunemill.wrap({!r}, model)")
