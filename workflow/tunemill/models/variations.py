"""More inputs for a model than the one example that it came with.

Nothing says what inputs a user's model accepts, so each variation stays within the example's own
range of values where it can, and the caller drops those that the model refuses.
"""

from collections.abc import Callable, Iterator

import torch

from tunemill.models.calls import Tensors


def candidates(first: Tensors, draw: Callable[[int], Tensors]) -> Iterator[Tensors]:
    """The safest first. `draw(n)` is the source's own example number n, which may equal `first`."""
    yield draw(1)
    # Flips the sign of sums and means, and so takes the other side of most branches on data.
    yield tuple(map(mirrored, first))
    yield draw(2)
    for _ in range(2):
        yield tuple(map(redrawn, first))
    yield tuple(redrawn(tensor) if tensor.is_floating_point() else tensor for tensor in first)
    for index, tensor in enumerate(first):
        yield (*first[:index], redrawn(tensor), *first[index + 1 :])


def is_integer(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def is_continuous(tensor: torch.Tensor) -> bool:
    """Not a mask, a constant, or whole numbers that are stored as floats."""
    if not tensor.is_floating_point() or not tensor.isfinite().all():
        return False
    return bool((tensor != tensor.round()).any() and tensor.min() < tensor.max())


def mirrored(tensor: torch.Tensor) -> torch.Tensor:
    """Continuous values, reflected within their range. Any other tensor as it is."""
    if not is_continuous(tensor):
        return tensor
    lowest, highest = tensor.aminmax()
    return -tensor if lowest < 0 < highest else (lowest + highest - tensor).clamp(lowest, highest)


def redrawn(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.numel() == 0:
        return tensor
    values = tensor.flatten()
    if is_continuous(tensor):
        drawn = torch.randn_like(tensor) * tensor.std() + tensor.mean()
        return drawn.clamp(*tensor.aminmax())
    if (values != values[0]).any() or tensor.is_complex():
        return values[torch.randint(len(values), tensor.shape)]
    # A placeholder, such as torch.zeros or torch.ones.
    if tensor.is_floating_point():
        return tensor * (0.5 + torch.rand_like(tensor)) if values[0] else torch.randn_like(tensor)
    return torch.randint(max(int(values[0]), 1) + 1, tensor.shape).to(tensor.dtype)
