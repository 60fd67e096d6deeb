"""`tunemill init` and `tunemill models`: a first config, and the names to put in it."""

from pathlib import Path
from typing import Annotated

import typer

from tunemill.cli.tables import JsonOption, print_rows
from tunemill.errors import TunemillError
from tunemill.models import catalogue
from tunemill.models.selection import matches
from tunemill.models.sources import SUITES
from tunemill.models.sources.base import Folders
from tunemill.paths import CONFIG_FILE, PROFILES
from tunemill.support.packages import installed_version
from tunemill.support.records import write_atomically

STARTER = Path(__file__).with_name("starter.yaml")


def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Made if missing.")] = Path(),
    profiles: Annotated[
        bool, typer.Option("--profiles", help="Also copy the cluster profiles, to edit them.")
    ] = False,
) -> None:
    """Write a starting config.yaml, and its schema for editors."""
    from tunemill.config.schema import SCHEMA_FILE, schema_text

    copies = {folder / CONFIG_FILE: STARTER.read_text()}
    if installed_version("torchvision") is None and not (folder / CONFIG_FILE).exists():
        first = "  - torchvision:resnet18\n  # - path:"
        other = "  # - torchvision:resnet18 # needs the torchvision extra\n  - path:"
        copies[folder / CONFIG_FILE] = STARTER.read_text().replace(first, other)
        copies[folder / "model.py"] = STARTER.with_name("starter_model.txt").read_text()
    if profiles:
        for profile in sorted(PROFILES.glob("*/config.yaml")):
            copies[folder / profile.relative_to(PROFILES.parent)] = profile.read_text()
    missing = {path: text for path, text in copies.items() if not path.exists()}
    if not missing:
        raise TunemillError(f"{folder / CONFIG_FILE} exists already; edit it, or name another DIR")
    write_atomically(folder / SCHEMA_FILE, schema_text())
    for path, text in missing.items():
        write_atomically(path, text)
        print(f"Wrote {path}")
    print("Next, in that folder: tunemill run")


def models(
    pattern: Annotated[
        str, typer.Argument(help="Part of a name, or a shell pattern such as 'timm:vit_*'.")
    ] = "",
    torchbench_dir: Annotated[
        Path | None, typer.Option(help="A checkout of pytorch/benchmark, to list its models too.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List the model names that the installed suites know."""
    folders = Folders(Path.cwd(), torchbench_dir)
    glob = pattern if set(pattern) & set("*?[") else f"*{pattern}*"
    if suite := SUITES.get(pattern.partition(":")[0]):
        listings = {suite: catalogue.required_listing(suite, folders)}
    else:
        listings = catalogue.listings(folders)
    rows = [
        {"model": model, "suite": suite.prefix, "name": name}
        for suite, listing in listings.items()
        for name in listing.names
        if matches(model := f"{suite.prefix}:{name}", [glob])
    ]
    if as_json:
        print_rows(rows, as_json)
    elif rows:
        print("\n".join(row["model"] for row in rows))
    else:
        typer.echo(f"no model of an installed suite matches {pattern!r}", err=True)
