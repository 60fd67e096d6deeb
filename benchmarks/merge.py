"""Time `tunemill database merge` on 10,000 and 100,000 records, and print its peak memory.

    python benchmarks/merge.py results/database/host

The records are that database's own, each repeated with other timings.
"""

import json
import os
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

from tunemill.database import payloads, store
from tunemill.database.database import read_existing


def inflate(source: Path, count: int, out: Path) -> None:
    contents = read_existing(source)
    originals = [
        (history, trial, json.loads(contents.payloads[trial.id].read()))
        for history in contents.histories.values()
        for trial in history.trials.values()
        if trial.id in contents.records
    ]
    out.mkdir()
    pile = out.with_suffix(".records")
    with pile.open("wb") as file:
        wanted = range(count - len(contents.records))
        for number, (history, trial, fields) in zip(wanted, cycle(originals)):
            record = payloads.encode([fields[0], [1.0 + number], *fields[2:]])
            identity = payloads.record_id(trial.workload, record)
            history.trials[identity] = trial.model_copy(update={"id": identity})
            contents.records[identity] = contents.records[trial.id]
            contents.payloads[identity] = payloads.Span(pile, file.tell(), len(record))
            file.write(record)
    store.write_contents(out, contents)
    pile.unlink()


def time_merge(source: Path, out: Path) -> tuple[float, float]:
    """Seconds, and peak megabytes."""
    command = [sys.executable, "-m", "tunemill", "database", "merge", str(out), str(source)]
    started = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
    if status:
        sys.exit("the merge failed")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def main(database: Path) -> None:
    for count in (10_000, 100_000):
        with tempfile.TemporaryDirectory() as scratch:
            source = Path(scratch, "source")
            inflate(database, count, source)
            size = (source / store.RECORDS_FILE).stat().st_size / 2**20
            seconds, peak = time_merge(source, Path(scratch, "merged"))
            print(f"{count} records ({size:.0f} MB): {seconds:.1f} s, peak {peak:.0f} MB")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
