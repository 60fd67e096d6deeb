"""Where TVM code runs: on this machine, or on a device behind an RPC tracker."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import tvm

from tunemill.config.target import RpcConfig
from tunemill.errors import TunemillError
from tunemill.targets.target import Target
from tunemill.timing import rpc

T = TypeVar("T")

_ATTEMPTS = 3


class Device:
    """This machine."""

    def __init__(self, target: Target) -> None:
        self.target = target

    @property
    def handle(self) -> Any:
        return tvm.device(self.target.tvm["kind"].replace("llvm", "cpu"))

    def tensor(self, array: np.ndarray) -> Any:
        return tvm.runtime.tensor(array, self.handle)

    def load(self, module: Any) -> Any:
        """A built module, as one whose functions run on the device."""
        return module

    def attempt(self, action: Callable[[], T]) -> T:
        return action()


class RemoteDevice(Device):
    def __init__(self, target: Target, config: RpcConfig) -> None:
        super().__init__(target)
        self._config = config
        self.unreachable: TunemillError | None = None
        """Set when the device did not come back: a fault of the set-up, not of a model."""
        self._begin(rpc.connect(config))

    @property
    def handle(self) -> Any:
        return self.session.device(self.target.tvm["kind"].replace("llvm", "cpu"))

    def load(self, module: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            return self.load_file(rpc.export_for_device(module, Path(folder, "kernels")))

    def load_file(self, library: Path) -> Any:
        # The device's loader knows a library by its path, and would return the first of a name.
        self._uploads += 1
        with tempfile.TemporaryDirectory() as folder:
            link = Path(folder, f"{self._uploads}-{library.name}")
            link.symlink_to(library.resolve())
            return rpc.upload(self.session, link)

    def attempt(self, action: Callable[[], T]) -> T:
        """Do it, again in a new session if this one has expired or the server has restarted."""
        for _ in range(_ATTEMPTS - 1):
            try:
                return action()
            except (RuntimeError, OSError):
                if self._is_alive():
                    raise
            print("The RPC session ended; asking for a new one.", flush=True)
            try:
                self._begin(rpc.connect(self._config, patience=rpc.RESTART_SECONDS))
            except TunemillError as error:
                self.unreachable = error
                raise
        return action()

    def _begin(self, session: Any) -> None:
        self.session = session
        self._uploads = 0
        rpc.use_threads(session, self.target.threads)
        self.threads = int(session.get_function("runtime.NumThreads")())

    def _is_alive(self) -> bool:
        try:
            self.session.get_function("runtime.NumThreads")()
        except (RuntimeError, OSError):
            return False
        return True
