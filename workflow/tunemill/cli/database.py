"""`tunemill database`: merge in, inspect and prune tuning databases."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tunemill.cli.tables import JsonOption, print_rows
from tunemill.database.database import read_existing
from tunemill.database.history import TaskResult
from tunemill.errors import TunemillError
from tunemill.support.quick_import import import_tvm_without_torch

app = typer.Typer(help="Merge in, inspect and prune tuning databases.", no_args_is_help=True)

Folder = Annotated[Path, typer.Argument(help="A database folder, such as results/database/host.")]


@app.command()
def merge(
    database: Folder,
    sources: Annotated[
        list[Path], typer.Argument(help="The folders to add: tunemill's or plain MetaSchedule's.")
    ],
) -> None:
    """Add other databases to DATABASE, which is created if need be."""
    from tunemill.database.merge import merge_in

    import_tvm_without_torch()  # it reads a sample of each source
    print(f"added {merge_in(database, sources)} records to {database}")


@app.command()
def inspect(database: Folder, as_json: JsonOption = False) -> None:
    """List each task: where it was tuned, its trials, and its winner."""
    contents = read_existing(database)
    rows = []
    for (setup, task_id), history in sorted(contents.histories.items()):
        target, result = contents.setups[setup], TaskResult.of(history)
        row = _row(
            task=task_id,
            name=history.task.name,
            processor=target.processor,
            threads=target.threads,
            tvm=target.tvm_version,
            trials=result.trials,
            records=sum(identity in contents.records for identity in history.trials),
            variant=result.variant,
            latency_us=result.latency_us,
            default_us=result.default_us,
            stop=result.stop,
        )
        rows.append(row)
    for workload, records in sorted(contents.plain_records().items()):
        fastest = contents.records[records[0]].latency_us
        rows.append(_row(task=workload, name="(plain)", records=len(records), latency_us=fastest))
    print_rows(rows, as_json)


@app.command()
def prune(
    database: Folder,
    keep: Annotated[
        int | None, typer.Option(min=1, help="Keep this many of each task's best records.")
    ] = None,
    other_machines: Annotated[
        bool,
        typer.Option("--other-machines", help="Remove what was not tuned for its own target."),
    ] = False,
) -> None:
    """Remove records that compile would not use. Winners for its own target always stay."""
    from tunemill.database.prune import prune as remove_records

    if keep is None and not other_machines:
        raise TunemillError("nothing to prune was named; give --keep N, --other-machines or both")
    print(f"removed {remove_records(database, keep, other_machines)} records from {database}")


def _row(**cells: Any) -> dict[str, Any]:
    columns = ("task", "name", "processor", "threads", "tvm", "trials", "records", "variant")
    return dict.fromkeys((*columns, "latency_us", "default_us", "stop")) | cells
