import itertools
import textwrap

import numpy as np
import pytest

from tunemill.config.load import check_config
from tunemill.examples.stage import make_examples
from tunemill.examples.store import Examples
from tunemill.export.exported import Exported
from tunemill.export.stage import export
from tunemill.pipeline.run import Run
from tunemill.runtime.tensors import to_numpy, to_torch

MODELS = """
import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 5)

    def forward(self, x):
        return self.layer(x)

    def get_example_inputs(self):
        return (torch.randn(4, 6),)


class Offset(Classifier):
    def forward(self, x):
        return {"scores": self.layer(x) + 100, "ids": (x[:, :2] > 0).long(), "sum": x.sum(1)}


class Running(Classifier):
    def forward(self, x):
        return x.cumsum(0)

    def get_example_inputs(self):
        return (torch.linspace(-1, 1, 24).reshape(4, 6),)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 8)

    def forward(self, ids, attention_mask, gain):
        return self.table(ids) * attention_mask.sum(1)[:, None, None] * gain

    def get_example_inputs(self):
        return torch.randint(50, (2, 5)), torch.ones(2, 5, dtype=torch.int64), torch.tensor(1.5)
"""


class Subject:
    """An exported model, whose examples can be made from any data."""

    def __init__(self, folder, spec):
        self.folder, self.spec, self._count = folder, spec, itertools.count()
        export(self.model().entry, folder / "export")
        self.exported = Exported(folder / "export")
        self._module = self.exported.flat_module()

    def model(self, **keys):
        (model,) = Run.start(check_config({"models": [self.spec | keys]})).models.values()
        return model

    def examples(self, data=None, **keys):
        """`data` is a path, or the arrays of an .npz file."""
        out = self.folder / f"examples-{next(self._count)}"
        if isinstance(data, dict):
            np.savez(self.folder / "data.npz", **data)
            data = self.folder / "data.npz"
        model = self.model(precision="int8", data=data and str(data), **keys)
        make_examples(self.exported.folder, model.data, model.quality, out)
        self.quality = model.quality
        return Examples(out)

    def function(self, code, name):
        file = self.folder / f"code{next(self._count)}.py"
        file.write_text("import numpy as np\nimport torch\n" + textwrap.dedent(code))
        return f"path:{file},function:{name}"

    def run(self, inputs):
        return [to_numpy(output) for output in self._module(*map(to_torch, inputs))]


@pytest.fixture(scope="session")
def subject(tmp_path_factory):
    """Exports a class of `MODELS`, or any other model, once."""
    made = {}

    def exported(name, **keys):
        key = repr((name, keys))
        if key not in made:
            folder = tmp_path_factory.mktemp("model")
            (folder / "net.py").write_text(MODELS)
            model = name if ":" in name else f"path:{folder}/net.py,class:{name}"
            made[key] = Subject(folder, {"model": model, **keys})
        return made[key]

    return exported


@pytest.fixture
def rows():
    """The rows of one input that hold examples, over some calls."""
    return lambda calls, at=0: np.concatenate([call.inputs[at][: call.rows] for call in calls])


@pytest.fixture
def features():
    return np.random.default_rng(0).standard_normal((203, 6), np.float32)
