"""`tunemill models`."""

from pathlib import Path
from typing import Annotated

import typer

from tunemill.cli.tables import JsonOption, print_rows
from tunemill.errors import TunemillError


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
    prefix = pattern.partition(":")[0]
    glob = pattern if set(pattern) & set("*?[") else f"*{pattern}*"
    rows = []
    for suite in [SUITES[prefix]] if prefix in SUITES else SUITES.values():
        listing = catalogue.listing(suite, folders)
        if listing is None and prefix in SUITES:
            raise TunemillError(f"the suite {prefix} is not set up; {suite.setup}")
        for name in listing.names if listing else ():
            model = f"{suite.prefix}:{name}"
            if matches(model, [glob]):
                rows.append({"model": model, "suite": suite.prefix, "name": name})
    if as_json:
        print_rows(rows, as_json)
    elif rows:
        print("\n".join(row["model"] for row in rows))
    else:
        typer.echo(f"no model of an installed suite matches {pattern!r}", err=True)
