"""The timing protocol: runners take turns, a block of calls each, in a changing order."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tunemill.config.benchmark import BenchmarkConfig

# With fewer blocks an interval says little, so slow models overrun `seconds` rather than go lower.
FEWEST_BLOCKS = 6
# Enough for a block's median; it keeps a microsecond model from filling samples.parquet.
MOST_CALLS_PER_BLOCK = 200


@dataclass(frozen=True)
class Schedule:
    rounds: int
    calls: dict[str, list[int]]
    """For each runner, the number of timed calls in each round."""


def plan_rounds(latency_ms: Mapping[str, float], settings: BenchmarkConfig) -> Schedule:
    """Give every runner the same number of calls if `repeat` is set, else about the same time."""
    if settings.repeat is not None:
        rounds = min(settings.blocks, settings.repeat)
        whole, left = divmod(settings.repeat, rounds)
        shares = [whole + (index < left) for index in range(rounds)]
        return Schedule(rounds, dict.fromkeys(latency_ms, shares))

    budget_ms = settings.seconds * 1000
    # A block is at least an untimed call and a timed one.
    affordable = int(budget_ms / (2 * sum(latency_ms.values())))
    rounds = min(settings.blocks, max(FEWEST_BLOCKS, affordable))
    block_ms = budget_ms / rounds / len(latency_ms)
    calls = {
        runner: [min(max(int(block_ms / latency) - 1, 1), MOST_CALLS_PER_BLOCK)] * rounds
        for runner, latency in latency_ms.items()
    }
    return Schedule(rounds, calls)


def rotate(
    schedule: Schedule, time_block: Callable[[str, int], list[float] | None]
) -> dict[str, list[list[float]]]:
    """Collect the blocks. A runner whose block comes back as None has failed and is left out."""
    blocks: dict[str, list[list[float]]] = {runner: [] for runner in schedule.calls}
    for index in range(schedule.rounds):
        for runner in _order(list(blocks), index):
            times = time_block(runner, schedule.calls[runner][index])
            if times is None:
                del blocks[runner]
            else:
                blocks[runner].append(times)
    return blocks


def _order(runners: list[str], index: int) -> list[str]:
    """Each runner gets each position in turn; reversing varies whom it follows."""
    if not runners:
        return []
    lap, start = divmod(index, len(runners))
    turned = runners[start:] + runners[:start]
    return turned[::-1] if lap % 2 else turned
