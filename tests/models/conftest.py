import textwrap

import pytest
import torch

from tunemill.config.model import ModelSpec
from tunemill.export import stage
from tunemill.export.exported import Exported
from tunemill.models.entries import expand

PREAMBLE = "import dataclasses\nimport torch\nfrom torch import nn\n"


@pytest.fixture(autouse=True)
def all_models_selected(monkeypatch):
    monkeypatch.delenv("TORCHBENCH_ONLY_MODELS", raising=False)


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Beside another test process, OpenMP's spinning makes small operators far slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def entries(tmp_path):
    """Expands items of `models:`, with relative paths in the test's folder."""

    def expanded(*items, torchbench_dir=None):
        specs = [ModelSpec.model_validate(item) for item in items]
        return expand(specs, base=tmp_path, torchbench_dir=torchbench_dir)

    return expanded


@pytest.fixture
def export(entries, tmp_path_factory):
    def exported(model, torchbench_dir=None, **options):
        (entry,) = entries({"model": model, **options}, torchbench_dir=torchbench_dir)
        out = tmp_path_factory.mktemp("export")
        stage.export(entry, out)
        return Exported(out)

    return exported


@pytest.fixture
def export_code(export, tmp_path):
    """Exports the class `Net` of some source text."""

    def exported(code, **options):
        (tmp_path / "net.py").write_text(PREAMBLE + textwrap.dedent(code))
        return export("path:net.py,class:Net", **options)

    return exported
