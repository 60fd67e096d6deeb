import pytest

from tunemill.config.load import check_config
from tunemill.errors import TunemillError
from tunemill.outcome import Failure, Outcome
from tunemill.pipeline.run import Run
from tunemill.pipeline.stages import job_of


def give_verdict(folder, status, **settings):
    (folder / "net.pt2").touch()
    settings |= {"models": [str(folder / "net.pt2")], "results": str(folder / "results")}
    run = Run.start(check_config(settings))
    job = job_of(run, "benchmark", model="net", target="host")
    failure = Failure(stage="benchmark", status=status, reason="why", log="log")
    Outcome(key="", failure=failure).write(job.outcome_file)
    job_of(run, "verdict").work()


@pytest.mark.parametrize(
    ("status", "advice", "retry_helps"),
    [
        ("unchecked", "weights and inputs", False),
        ("fail_accuracy", "the benchmark's log", False),
        ("timeout", "raise `limits`", True),
        ("fail_run", "mend what the reason names", True),
    ],
)
def test_the_advice_fits_the_status(tmp_path, status, advice, retry_helps):
    with pytest.raises(TunemillError, match=rf"1 did not pass \(net\).*{advice}") as raised:
        give_verdict(tmp_path, status)
    assert ("retry_failed" in str(raised.value)) == retry_helps


def test_an_expected_failure_that_matches_no_model_warns(tmp_path, capsys):
    give_verdict(tmp_path, "fail_run", expected_failures=["n*", "nett"])
    (line,) = capsys.readouterr().out.splitlines()
    assert "'nett', which matches no model of this run; did you mean 'net'" in line
