import textwrap

import pytest

import tunemill
from tunemill.config.model import ModelSpec
from tunemill.models.entries import expand

PREAMBLE = "import torch\nfrom torch import nn\n"


@pytest.fixture(scope="session")
def compiled(host_target, tmp_path_factory):
    """An imported folder as a loaded bundle, on default schedules."""
    from tunemill.compile.stage import compile_bundle

    def load(imported):
        bundle = tmp_path_factory.mktemp("bundle")
        compile_bundle(imported, host_target, None, "auto", bundle)
        return tunemill.load(bundle)

    return load


@pytest.fixture(scope="session")
def imported(tmp_path_factory):
    """Imports a module, or a function of tensors. Returns the folder and the program."""
    import torch

    from tunemill.importer.stage import import_module

    class Function(torch.nn.Module):
        def __init__(self, function):
            super().__init__()
            self.function = function

        def forward(self, *inputs):
            return self.function(*inputs)

    def run(model, *inputs, check=False):
        folder = tmp_path_factory.mktemp("imported")
        module = model if isinstance(model, torch.nn.Module) else Function(model)
        return folder, import_module(module.eval(), inputs, folder, check)

    return run


@pytest.fixture
def exported(tmp_path):
    """Runs the export stage on the class `Net` of some source text."""
    from tunemill.export.stage import export

    def run(code):
        (tmp_path / "net.py").write_text(PREAMBLE + textwrap.dedent(code))
        (entry,) = expand([ModelSpec.model_validate("path:net.py,class:Net")], base=tmp_path)
        export(entry, tmp_path / "export")
        return tmp_path / "export"

    return run
