import runpy
from pathlib import Path

import pandas as pd

from tunemill.report import formats

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "bench.py"


def test_the_mean_leaves_out_what_ran_mostly_in_pytorch(capsys):
    def rows(model, eager_ms, share):
        return [(model, "tvm", "pass", 1.0, share), (model, "eager", "pass", eager_ms, None)]

    table = pd.DataFrame(
        [*rows("whole", 2.0, 1.0), *rows("older", 8.0, None), *rows("little", 1.0, 0.0)],
        columns=["model", "runner", "status", "median_ms", "tvm_share"],
    )
    assert runpy.run_path(str(SCRIPT))["print_models"](table)
    output = capsys.readouterr().out
    assert f"geometric mean {formats.times(4)}, lowest {formats.times(2)}." in output
    assert "mostly in PyTorch: little." in output
