"""The names that users' scripts and stored results rely on, in the tunemill that is importable.

    python tests/released/interface.py PROJECT

prints them as JSON. PROJECT is the folder that `store.py` makes.
"""

import json
import re
import sys
from pathlib import Path

import typer

from tunemill import paths
from tunemill.backends.spaces import design_space, kernel_of, task_of
from tunemill.cli import app
from tunemill.config.root import Config
from tunemill.kernels.tasks import TaskList
from tunemill.report.tables import SCHEMAS
from tunemill.targets.target import Target


def python_names():
    """Every dotted name that the manual imports or shows."""
    pages = [paths.PROJECT / "README.md", *(paths.PROJECT / "docs").glob("*.md")]
    text = "\n".join(page.read_text() for page in pages)
    # `tunemill.prefetch_*` and the like are annotations in TIR.
    yield from re.findall(r"(?<![\w/.\"-])tunemill(?:\.\w+)+(?![\w*])", text)
    for module, names in re.findall(r"from (tunemill[\w.]*) import (\([^)]*\)|[\w, ]+)", text):
        for name in names.strip("()").split(","):
            yield from (f"{module}.{word}" for word in name.split()[:1])


def rules():
    folder = paths.SNAKEFILE.parent
    text = "\n".join(file.read_text() for file in [paths.SNAKEFILE, *folder.rglob("*.smk")])
    return re.findall(r"^\s*(?:rule|checkpoint) (\w+):", text, re.MULTILINE)


def commands(command, words):
    yield words
    options = (option for parameter in command.params for option in parameter.opts)
    yield from (f"{words} {option}" for option in options if option.startswith("-"))
    for name, child in getattr(command, "commands", {}).items():
        yield from commands(child, f"{words} {name}")


def config_keys(schema, definitions, path=""):
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    yield from (f"{path}={value}" for value in schema.get("enum", ()))
    for key, child in schema.get("properties", {}).items():
        yield f"{path}.{key}"
        yield from config_keys(child, definitions, f"{path}.{key}")
    for child in [
        *schema.get("anyOf", ()),
        schema.get("items"),
        schema.get("additionalProperties"),
    ]:
        if isinstance(child, dict):
            yield from config_keys(child, definitions, path)


def kernels(project):
    """Each stored kernel's id, with its variants and their knobs."""
    for listing in project.glob("*/tasks/*/*.json"):
        target = Target.read(listing.parents[2] / "targets" / f"{listing.parent.name}.json")
        for use in TaskList.read(listing).tasks:
            task = task_of(kernel_of(use.task), target)
            for variant in task.variants:
                name = f"{task.family} {task.name} {task.id} {variant}"
                yield name
                yield from (f"{name} {knob}" for knob in design_space(task, variant, target).knobs)


def describe(project):
    schema = Config.model_json_schema()
    names = {
        "python": python_names(),
        "rules": rules(),
        "commands": commands(typer.main.get_command(app), "tunemill"),
        "config": (key[1:] for key in config_keys(schema, schema["$defs"])),
        "columns": (
            f"{name}.{each.name}: {each.type}" for name in SCHEMAS for each in SCHEMAS[name]
        ),
        "kernels": kernels(project),
    }
    return {kind: sorted(set(each)) for kind, each in names.items()}


if __name__ == "__main__":
    print(json.dumps(describe(Path(sys.argv[1])), indent=1))
