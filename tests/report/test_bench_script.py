import runpy
from pathlib import Path

from tunemill.report import formats

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "bench.py"


def test_the_mean_leaves_out_what_ran_mostly_in_pytorch(capsys):
    def rows(eager_ms, share):
        return [
            {"runner": "tvm", "status": "pass", "median_ms": 1.0, "tvm_share": share},
            {"runner": "eager", "status": "pass", "median_ms": eager_ms, "tvm_share": None},
        ]

    models = {"whole": rows(2.0, 1.0), "older": rows(8.0, None), "little": rows(1.0, 0.0)}
    assert runpy.run_path(str(SCRIPT))["print_models"](models)
    output = capsys.readouterr().out
    assert f"geometric mean {formats.times(4)}, lowest {formats.times(2)}." in output
    assert "mostly in PyTorch: little." in output
