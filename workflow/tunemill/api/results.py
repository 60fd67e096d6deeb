"""A run's rows, for pandas."""

from pathlib import Path

import pandas as pd

from tunemill.report.tables import SCHEMAS, find_report, read_table


def read_results(folder: str | Path = "results") -> pd.DataFrame:
    """The rows of `results.parquet`, from a results folder or from its `report` folder."""
    report = find_report(Path(folder).expanduser())
    return read_table(report, "results", SCHEMAS["results"].names).to_pandas()


def rows_of(bundle: Path) -> pd.DataFrame | None:
    """Those of every runner. None unless the bundle lies in a results folder that reports it."""
    results = bundle.parent.parent.parent
    if not (results / "report" / "results.parquet").is_file():
        return None
    rows, key = read_results(results), ["model", "sweep", "target", "machine"]
    own = rows.loc[rows.bundle == str(bundle.relative_to(results)), key].drop_duplicates()
    return rows.merge(own, on=key) if len(own) else None
