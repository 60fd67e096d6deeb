"""Where things lie: the artifacts under the results folder, and the workflow's own files."""

from dataclasses import dataclass
from pathlib import Path

PACKAGE = Path(__file__).parent

# A wheel carries a copy of the checkout's config.yaml, envs/ and workflow/ inside the package.
PROJECT = PACKAGE / "project" if (PACKAGE / "project").is_dir() else PACKAGE.parents[1]
CONFIG_FILE = Path("config.yaml")
DEFAULT_CONFIG = PROJECT / "config.yaml"
SNAKEFILE = PROJECT / "workflow" / "Snakefile"
PROFILES = PROJECT / "workflow" / "profiles"


@dataclass(frozen=True)
class Layout:
    """The results folder. The rules get their patterns by passing names such as `{model}`."""

    root: Path

    @property
    def run(self) -> Path:
        return self.root / "run.json"

    @property
    def report(self) -> Path:
        return self.root / "report"

    @property
    def scratch(self) -> Path:
        return self.root / ".scratch"

    def target(self, target: str) -> Path:
        return self.root / "targets" / f"{target}.json"

    def source(self, model: str) -> Path:
        """A live model, as `tunemill.optimize` saves it."""
        return self.root / "sources" / model

    def export(self, model: str) -> Path:
        return self.root / "models" / model / "export"

    def examples(self, model: str) -> Path:
        return self.root / "models" / model / "examples"

    def imported(self, model: str) -> Path:
        return self.root / "models" / model / "import"

    def calibrations(self, target: str) -> Path:
        return self.root / "calibrations" / target

    def calibration(self, target: str, model: str) -> Path:
        return self.calibrations(target) / f"{model}.json"

    def lowered(self, target: str, model: str) -> Path:
        return self.root / "lowered" / target / model

    def tasks(self, target: str, model: str) -> Path:
        return self.root / "tasks" / target / f"{model}.json"

    @property
    def plans(self) -> Path:
        return self.root / "plans"

    def plan(self, target: str) -> Path:
        return self.plans / f"{target}.json"

    def tuning(self, target: str) -> Path:
        return self.root / "tuning" / target

    def database(self, target: str) -> Path:
        return self.root / "database" / target

    def merged(self, target: str) -> Path:
        return self.database(target) / "merged.json"

    def winners(self, target: str, model: str) -> Path:
        """A model's outcome of tuning, which the merge writes."""
        return self.outcome("winners", target, model)

    def bundle(self, target: str, model: str) -> Path:
        return self.root / "bundles" / target / model

    def untuned_bundle(self, target: str, model: str) -> Path:
        return self.root / "untuned" / target / model

    def benchmark(self, machine: str, target: str, model: str) -> Path:
        return self.root / "benchmarks" / machine / target / model

    def outcomes(self, stage: str) -> Path:
        return self.root / "outcomes" / stage

    def outcome(self, stage: str, *names: str) -> Path:
        return self.root / "outcomes" / f"{Path(stage, *names)}.json"

    def usage(self, stage: str, *names: str) -> Path:
        return self.root / "usage" / f"{Path(stage, *names)}.tsv"

    def log(self, stage: str, *names: str) -> Path:
        return self.root / "logs" / f"{Path(stage, *names)}.log"
