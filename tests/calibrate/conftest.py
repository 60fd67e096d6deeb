import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import tunemill
from tunemill.benchmark.check import check
from tunemill.calibrate.stage import calibrate
from tunemill.compile.stage import extract_and_compile
from tunemill.config.model import ModelSpec
from tunemill.config.quality import QualityConfig
from tunemill.examples.stage import make_examples
from tunemill.examples.store import Examples
from tunemill.export.exported import Exported
from tunemill.export.stage import export
from tunemill.importer.stage import import_model
from tunemill.models.entries import expand
from tunemill.targets.target import Target

PREAMBLE = "import torch\nfrom torch import nn\n"


@dataclass
class Prepared:
    """A model that has been through the stages before calibrate."""

    folder: Path
    target: Target
    quality: QualityConfig

    @property
    def imported(self):
        return self.folder / "import"

    @property
    def examples(self):
        return Examples(self.folder / "examples")

    def calibrate(self, precision="int8", target=None):
        target = target or self.target
        return calibrate(self.imported, target, "auto", precision, self.examples, self.quality)

    def bundle(self, calibration, name="bundle"):
        out = self.folder / name
        extract_and_compile(self.imported, self.target, None, "auto", out, calibration=calibration)
        return tunemill.load(out)

    def verdict(self, bundle, reduced=True):
        exported = Exported(self.folder / "export")
        if not reduced:
            return check(bundle.run, exported)
        return check(bundle.run, exported, "auto", None, self.examples, self.quality, True)


@pytest.fixture(scope="module", autouse=True)
def one_torch_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def prepare(tmp_path_factory, host_target):
    """Exports and imports the class `Net` of some source text, and makes its examples."""

    def run(code, quality=None, **options):
        folder, quality = tmp_path_factory.mktemp("model"), QualityConfig(**quality or {})
        (folder / "net.py").write_text(PREAMBLE + textwrap.dedent(code))
        spec = ModelSpec.model_validate({"model": "path:net.py,class:Net", **options})
        (entry,) = expand([spec], base=folder, torchbench_dir=None)
        for stage in ("export", "import"):
            (folder / stage).mkdir()
        export(entry, folder / "export")
        import_model(folder / "export", folder / "import")
        make_examples(folder / "export", None, quality, folder / "examples")
        return Prepared(folder, host_target, quality)

    return run
