"""`tunemill models`."""

from pathlib import Path
from typing import Annotated

import typer

from tunemill.cli.tables import JsonOption, print_rows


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
    from tunemill.models import catalogue
    from tunemill.models.selection import matches
    from tunemill.models.sources import SUITES
    from tunemill.models.sources.base import Folders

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
