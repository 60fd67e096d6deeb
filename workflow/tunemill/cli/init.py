"""`tunemill init`."""

from pathlib import Path
from typing import Annotated

import typer

from tunemill.errors import TunemillError
from tunemill.paths import CONFIG_FILE, PROFILES

STARTER = Path(__file__).with_name("starter.yaml")


def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Made if missing.")] = Path(),
    profiles: Annotated[
        bool, typer.Option("--profiles", help="Also copy the cluster profiles, to edit them.")
    ] = False,
) -> None:
    """Write a starting config.yaml, and its schema for editors."""
    from tunemill.config.schema import SCHEMA_FILE, schema_text
    from tunemill.support.records import write_atomically

    copies = {folder / CONFIG_FILE: STARTER}
    if profiles:
        for profile in sorted(PROFILES.glob("*/config.yaml")):
            copies[folder / profile.relative_to(PROFILES.parent)] = profile
    missing = {path: source for path, source in copies.items() if not path.exists()}
    if not missing:
        raise TunemillError(f"{folder / CONFIG_FILE} exists already; edit it, or name another DIR")
    write_atomically(folder / SCHEMA_FILE, schema_text())
    for path, source in missing.items():
        write_atomically(path, source.read_text())
        print(f"Wrote {path}")
    print("Next, in that folder: tunemill run")
