"""Made-up arguments for a kernel that runs outside its model."""

import numpy as np

from tunemill.backends.spaces import implementation_of
from tunemill.kernels.access import Access
from tunemill.kernels.tasks import Task
from tunemill.targets.target import Target


def example_arguments(task: Task, variant: str, target: Target, seed: int) -> list[np.ndarray]:
    """Valid inputs and zeroed outputs. For one seed, every variant computes the same outputs."""
    implementation = implementation_of(task, variant, target)
    buffers = implementation.function().params
    random = np.random.default_rng(seed)
    arrays = [
        implementation.pack(index, _example(access, random))
        for index, access in enumerate(implementation.kernel.inputs)
    ]
    shapes = [tuple(map(int, buffer.shape)) for buffer in buffers]
    inputs = [array.reshape(shape) for array, shape in zip(arrays, shapes, strict=False)]
    outputs = zip(shapes[len(inputs) :], buffers[len(inputs) :], strict=True)
    return inputs + [np.zeros(shape, str(buffer.dtype)) for shape, buffer in outputs]


def _example(access: Access, random: np.random.Generator) -> np.ndarray:
    if access.dtype == "bool":
        return random.random(access.size) < 0.8
    if "float" not in access.dtype:
        # Integers may be indices, and 0 is the only one that is valid in every table.
        return np.zeros(access.size, access.dtype)
    values = random.random(access.size, dtype=np.float32) - np.float32(0.5)
    return values.astype(access.dtype, copy=False)
