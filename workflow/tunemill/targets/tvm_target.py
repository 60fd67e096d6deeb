"""A resolved target in TVM's own form."""

import tvm

from tunemill.targets.target import Target


def tvm_target(target: Target) -> tvm.target.Target:
    """Without a host of its own, a cross-compiled module would get this machine's."""
    device = tvm.target.Target(target.tvm)
    return device if device.host is not None else device.with_host(device)
