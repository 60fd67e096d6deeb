"""The names in each suite, without importing torch: a subprocess lists them once per version."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tunemill.errors import TunemillError
from tunemill.models.sources import SUITES
from tunemill.models.sources.base import Folders, Listing, Suite
from tunemill.support.packages import installed_version
from tunemill.support.text import one_line

TIMEOUT_SECONDS = 600


def listing(suite: Suite, folders: Folders) -> Listing | None:
    """None when the suite is not installed here."""
    if suite.package is None:
        return suite.listing(folders)
    return _cached_listing(suite.prefix, suite.package, cache_folder())


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(caches, "tunemill", "catalogue")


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
            subprocess.run(
                command, capture_output=True, text=True, check=True, timeout=TIMEOUT_SECONDS
            )
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            last_line = str(error.stderr or error).strip().rpartition("\n")[2]
            raise TunemillError(
                f"cannot list the models of {prefix}: {one_line(last_line)}; "
                f"reinstall {SUITES[prefix].package}"
            ) from None
        return Listing.read(file)


def _write_listing(prefix: str, file: str) -> None:
    found = SUITES[prefix].listing(Folders(Path.cwd()))
    assert found is not None
    found.write(Path(file))


if __name__ == "__main__":
    _write_listing(*sys.argv[1:])
