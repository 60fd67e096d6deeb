"""What the report and `tunemill compare` say about precision and quality."""

import json

import pytest

from tunemill.benchmark.measurement import MEASUREMENT_FILE, Measurement
from tunemill.config.quality import QualityConfig
from tunemill.extract.calibration import LayerChoice
from tunemill.report.compare import compare_runs
from tunemill.report.tables import read_table

LAYERS = {
    "stem<b>": LayerChoice(type="float32", reason="it does most harm", multiplications=100),
    "body.0": LayerChoice(type="int8", reason="as asked", multiplications=500),
    "body.1": LayerChoice(type="int8", reason="as asked", multiplications=400),
}


def quantized(results, model="net", quality=0.996, has_real_data=False):
    facts = {
        "precision": "int8",
        "quality": QualityConfig(),
        "has_real_data": has_real_data,
        "layers": LAYERS,
        "items": 4,
        "reduced_peaks": {"int8": 440},
    }
    rows = {
        "tvm": {"precision": "int8", "quality": quality, "size_mb": 12.5},
        "eager": {"precision": "bfloat16", "quality": 0.9999},
        "openvino": {"precision": "bfloat16", "quality": 0.9998, "rejected": ("NNCF: too low",)},
    }
    types = {"conv": "int8"}
    results.timed(model, facts=facts, rows=rows, types=types, tvm=2, eager=9, openvino=4)
    return results


def test_every_form_of_the_report_gives_quality_types_and_what_is_compared(results, capsys):
    quantized(results)
    quantized(results, "judged", has_real_data=True)
    results.timed("plain", tvm=1, eager=2)
    results.write()
    page, summary = ((results.report / name).read_text() for name in ("index.html", "summary.md"))
    for text in (page, summary, capsys.readouterr().out):
        for expected in (
            "Speed against quality",
            "0.9960",
            "90% int8, 10% float32",
            "it does most harm",
            "int8 against bfloat16",
            "among float32 runners",
            "not judged on real data for net,",
            "For net, judged, openvino runs in bfloat16",
        ):
            assert expected in text
    assert "Rejected: NNCF: too low" in page
    assert "stem<b>" not in page + summary


def test_the_tables_have_throughput_and_each_kernels_share_of_its_own_peak(results):
    quantized(results).write_tables()
    columns = ["precision", "quality", "size_mb", "median_ms", "items_per_second"]
    tuned = read_table(results.report, "results", columns).to_pylist()[0]
    assert (tuned["precision"], tuned["quality"], tuned["size_mb"]) == ("int8", 0.996, 12.5)
    assert tuned["items_per_second"] == pytest.approx(4000 / tuned["median_ms"])
    kernels = read_table(results.report, "kernels", ["precision", "gflops", "share_of_peak"])
    peaks = {row["precision"]: row["gflops"] / row["share_of_peak"] for row in kernels.to_pylist()}
    assert peaks == pytest.approx({"int8": 440, "float32": 110})


def test_an_older_measurement_ran_in_float32(results):
    results.timed("net", tvm=1, eager=2, openvino="skipped")
    file = results.subjects[0].benchmark / MEASUREMENT_FILE
    fields = json.loads(file.read_text()) | {"version": 2}
    for row in fields["rows"]:
        del row["precision"]
    file.write_text(json.dumps(fields))
    assert [row.precision for row in Measurement.read(file).rows] == ["float32", "float32", None]


@pytest.mark.parametrize(
    ("before", "after", "outcome", "note"),
    [
        (0.996, 0.996, "unchanged", ""),
        (0.996, 0.995, "unchanged", "quality fell from 0.9960 to 0.9950"),
        (0.996, 0.991, "lower quality", "quality fell from 0.9960 to 0.9910"),
        (None, 0.9995, "precision changed", "precision changed from float32 to int8; quality fell"),
        (None, 0.991, "lower quality", "precision changed from float32 to int8; quality fell"),
    ],
)
def test_compare_sees_precision_and_quality(new_results, before, after, outcome, note):
    old = new_results("old")
    if before:
        quantized(old, quality=before)
    else:
        old.timed("net", tvm=2, eager=30, openvino=8)
    new = quantized(new_results("new"), quality=after)
    [change] = compare_runs(old.write_tables(), new.write_tables(), 0.1).changes
    assert (change.outcome, change.regression) == (outcome, outcome == "lower quality")
    assert change.note.startswith(note) and bool(change.note) == bool(note)
    assert (change.peers_ratio is None) == (before is None)  # their precision changed too
