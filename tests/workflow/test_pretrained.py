"""Real weights, from the hub, through tuning to a bundle that is then used on its own."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

import tunemill

pytestmark = pytest.mark.slow

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "Water drives the wheel, and the wheel drives the stones that grind the grain. " * 20,
    "The mill turns.",
    "A miller sets the gap between the stones by ear, and by the feel of the flour. " * 3,
]


@pytest.fixture(scope="module")
def bundle(new_project, tmp_path_factory):
    project = new_project()
    dynamic = {
        "batch": {"axes": {"input_ids": 0}, "max": 3, "samples": [1]},
        "seq": {"axes": {"input_ids": 1}, "min": 2, "max": 256, "samples": [16, 128]},
    }
    model = {"model": f"huggingface:{MINILM}", "name": "minilm", "weights": "pretrained"}
    project.configure(models=[model | {"dynamic": dynamic}])
    project.snakemake()
    assert {row["shape"] for row in project.table("kernels") if row["tuned"]} == {"1x16", "1x128"}
    moved = tmp_path_factory.mktemp("deployed") / "minilm"
    shutil.move(project.results / project.tvm_rows()["minilm"]["bundle"], moved)
    shutil.rmtree(project.results)
    return moved


@torch.no_grad()
def test_minilm_embeds_padded_sentences_at_every_size(bundle):
    from transformers import AutoModel, AutoTokenizer

    tokenize, reference = AutoTokenizer.from_pretrained(MINILM), AutoModel.from_pretrained(MINILM)
    model = tunemill.load(bundle)
    for length in (2, 7, 16, 77, 128, 255, 256):
        for sentences in (SENTENCES[1:2], SENTENCES):
            fit = {"padding": "max_length", "truncation": True, "max_length": length}
            inputs = tokenize(sentences, return_tensors="pt", **fit)
            actual, expected = model(**inputs), reference(**inputs)
            assert type(actual) is type(expected)
            torch.testing.assert_close(dict(actual), dict(expected), rtol=1e-4, atol=1e-4)


def test_every_kernel_script_prints_a_time_without_tunemill(bundle, tmp_path):
    scripts, absent = tmp_path / "scripts", tmp_path / "absent"
    options = ["--dim=seq=128", "--dim=batch=1", f"--scripts={scripts}"]
    subprocess.run([sys.executable, "-m", "tunemill", "kernels", bundle, *options], check=True)
    absent.mkdir()
    for package in ("tunemill", "torch"):
        (absent / f"{package}.py").write_text("raise ImportError")
    environment = os.environ | {"PYTHONPATH": str(absent)}
    printed = [
        subprocess.check_output([sys.executable, script], env=environment, text=True)
        for script in scripts.glob("*.py")
    ]
    assert len(printed) > 5
    assert all(re.search(r"\d us", text) for text in printed)
