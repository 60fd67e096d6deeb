import runpy
from pathlib import Path

import pandas as pd

from tunemill.config.load import check_config, read_settings
from tunemill.report import formats

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "bench.py"))
COLUMNS = ["model", "runner", "status", "median_ms", "tvm_share", "precision", "relative_error"]


def test_the_mean_leaves_out_what_ran_mostly_in_pytorch(capsys):
    def rows(model, eager_ms, share):
        return [
            (model, "tvm", "pass", 1.0, share, "float32", None),
            (model, "eager", "pass", eager_ms, None, "float32", None),
        ]

    table = [*rows("whole", 2.0, 1.0), *rows("older", 8.0, None), *rows("little", 1.0, 0.0)]
    assert SCRIPT["print_models"](pd.DataFrame(table, columns=COLUMNS), "float32")
    output = capsys.readouterr().out
    assert f"geometric mean {formats.times(4)}, lowest {formats.times(2)}." in output
    assert "mostly in PyTorch: little." in output


def test_only_a_peer_of_the_same_precision_counts(capsys):
    table = [
        ("net", "tvm", "pass", 2.0, 1.0, "int8", 0.03),
        ("net", "eager", "pass", 1.0, None, "bfloat16", 0.001),
        ("net", "onnxruntime", "pass", 5.0, None, "int8", 0.01),
        ("net", "openvino", "pass", 3.0, None, "int8", 0.024),
        ("alone", "tvm", "pass", 2.0, 1.0, "int8", 0.03),
        ("alone", "openvino", "pass", 9.0, None, "bfloat16", 0.001),
    ]
    SCRIPT["print_models"](pd.DataFrame(table, columns=COLUMNS), "int8")
    output = capsys.readouterr().out
    assert "int8 peer: geometric mean 1.50x, lowest 1.50x." in output
    assert "at most 1.25x" in output
    assert "ran above int8: alone." in output


def test_each_precision_gives_a_config_of_the_same_models():
    settings = read_settings(SCRIPT["SETTINGS"])
    for precision in SCRIPT["PRECISIONS"]:
        config = check_config(SCRIPT["at_precision"](settings, precision, all_peers=False))
        assert [each.name for each in config.models] == [x["name"] for x in settings["models"]]
        assert {each.precision for each in config.models} == {precision}
        assert ("inductor" in config.benchmark.against) == (precision != "int8")
