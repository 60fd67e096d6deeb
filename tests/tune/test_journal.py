import json
import random
import resource
import signal

import pytest

from tunemill.database.journal import VERSION
from tunemill.errors import TunemillError


def latencies(results, task):
    return [trial.latency_us for trial in results.trials(task)]


def test_a_journal_cut_anywhere_keeps_its_whole_lines_and_goes_on(results, product, write_search):
    task = product()
    write_search(results, task, [1.0, 2.0, 3.0])
    path = results.journal(task).path
    whole = path.read_bytes()
    ends = [index + 1 for index, byte in enumerate(whole) if byte == ord("\n")]
    near_ends = [end + step for end in ends[:-1] for step in (-1, 0, 1)]
    for cut in [0, *near_ends, *random.Random(0).sample(range(len(whole)), 10)]:
        path.write_bytes(whole[:cut])
        kept = [1.0, 2.0, 3.0][: sum(end <= cut for end in ends[2:5])]
        results.merge()
        write_search(results, task, [9.0])
        assert latencies(results, task) == [*kept, 9.0]
        assert all(json.loads(line) for line in path.read_bytes().splitlines())


def test_a_damaged_line_costs_only_its_trial(results, product, write_search, caplog):
    task = product()
    write_search(results, task, [1.0, 2.0, 3.0])
    path = results.journal(task).path
    lines = path.read_bytes().splitlines(keepends=True)
    lines[3] = lines[3].replace(b"Split", b"Spilt")
    path.write_bytes(b"".join(lines))
    assert latencies(results, task) == [1.0, 3.0]
    assert "line 4" in caplog.text


def test_a_write_that_does_not_fit_is_one_line_and_loses_nothing(results, product, write_search):
    task = product()
    write_search(results, task, [1.0])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    room = results.journal(task).path.stat().st_size + 100
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(TunemillError, match=r"cannot write .* resumes"):
            write_search(results, task, [2.0])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    write_search(results, task, [3.0])
    assert latencies(results, task) == [1.0, 3.0]


@pytest.mark.parametrize("began_here", [False, True])
def test_a_journal_that_a_newer_release_wrote_to_is_refused(
    results, product, write_search, began_here
):
    write_search(results, product(), [1.0])
    path = results.journal(product()).path
    whole = path.read_bytes()
    newer = whole.replace(b'"version": %d' % VERSION, b'"version": 99', 1)
    path.write_bytes(whole + newer if began_here else newer)
    with pytest.raises(TunemillError, match="upgrade tunemill"):
        results.merge()
