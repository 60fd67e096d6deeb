"""The names in each suite, without importing torch: a subprocess lists them once per version."""

import contextlib
import functools
import subprocess
import sys
import tempfile
from pathlib import Path

from tunemill.errors import TunemillError
from tunemill.models.sources import SUITES
from tunemill.models.sources.base import Folders, Listing, Suite
from tunemill.support.caches import cache_folder
from tunemill.support.packages import installed_version
from tunemill.support.text import one_line

TIMEOUT_S = 600


def listing(suite: Suite, folders: Folders) -> Listing | None:
    """None when the suite is not installed here."""
    if suite.package is None:
        return suite.listing(folders)
    return _cached_listing(suite.prefix, suite.package, cache_folder("catalogue"))


def required_listing(suite: Suite, folders: Folders) -> Listing:
    if (found := listing(suite, folders)) is None:
        raise TunemillError(f"the suite {suite.prefix} is not set up; {suite.setup}")
    return found


def listings(folders: Folders) -> dict[Suite, Listing]:
    """Those of the suites that are installed here."""
    return {suite: found for suite in SUITES.values() if (found := listing(suite, folders))}


@functools.cache
def _cached_listing(prefix: str, package: str, cache: Path) -> Listing | None:
    if (version := installed_version(package)) is None:
        return None
    file = cache / f"{package}-{version}.json"
    # A cache that is missing, damaged or read-only costs time and nothing else.
    with contextlib.suppress(TunemillError, OSError):
        return Listing.read(file)
    found = _list_in_subprocess(prefix)
    with contextlib.suppress(OSError):
        found.write(file)
    return found


def _list_in_subprocess(prefix: str) -> Listing:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "listing.json")
        # -P: a timm.py in the user's folder must not stand in for the package.
        command = [sys.executable, "-P", "-m", __name__, prefix, str(file)]
        try:
            subprocess.run(command, capture_output=True, text=True, check=True, timeout=TIMEOUT_S)
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            cause = one_line(str(error.stderr or error).strip().rpartition("\n")[2])
            fix = f"reinstall {SUITES[prefix].package}"
            raise TunemillError(f"cannot list the models of {prefix}: {cause}; {fix}") from None
        return Listing.read(file)


if __name__ == "__main__":
    if listed := SUITES[sys.argv[1]].listing(Folders(Path.cwd())):
        listed.write(Path(sys.argv[2]))
