import numpy as np
import pytest

import tunemill
from tunemill.kernels.tasks import TaskList
from tunemill.report.compare import compare_runs

POOLED = """

class Pooled(Small):
    def forward(self, x):
        return super().forward(x).mean(0)
"""


@pytest.mark.slow
def test_a_dynamic_model_is_tuned_checked_and_timed_at_each_sample(project):
    with (project.folder / "model.py").open("a") as source:
        source.write(POOLED)
    rows = {"axes": {"x": 0}, "min": 5, "max": 8, "samples": [6, 8]}
    project.configure(models=[project.model("Pooled", dynamic={"rows": rows})])
    project.snakemake()

    results = project.table("results")
    assert {(row["shape"], row["runner"], row["status"]) for row in results} == {
        (shape, runner, "pass") for shape in ("6x64", "8x64") for runner in ("tvm", "eager")
    }
    kernels = project.table("kernels")
    assert {row["shape"] for row in [*kernels, *project.table("samples")]} == {"6x64", "8x64"}
    assert {row["shape"] for row in kernels if row["tuned"]} == {"6x64", "8x64"}
    tasks = TaskList.read(project.results / "tasks" / "host" / "pooled.json").tasks
    assert {use.task.id for use in tasks} == {row["task"] for row in kernels}

    [bundle] = {row["bundle"] for row in results if row["runner"] == "tvm"}
    model, row = tunemill.load(project.results / bundle), np.linspace(-1, 1, 64, dtype="float32")
    np.testing.assert_allclose(model(np.tile(row, (5, 1))), model(np.tile(row, (8, 1))), atol=1e-5)
    changes = compare_runs(project.results, project.results, threshold=0.05).changes
    assert [change.model for change in changes] == ["pooled (6x64)", "pooled (8x64)"]
