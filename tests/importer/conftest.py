import pytest

import tunemill


@pytest.fixture(scope="session")
def compiled(host_target, tmp_path_factory):
    """An imported folder as a loaded bundle, on default schedules."""
    from tunemill.compile.stage import extract_and_compile

    def load(imported):
        bundle = tmp_path_factory.mktemp("bundle")
        extract_and_compile(imported, host_target, None, "auto", bundle)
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
def exported(export_code):
    """The export stage's folder for the class `Net` of some source text."""
    return lambda code: export_code(code).folder
