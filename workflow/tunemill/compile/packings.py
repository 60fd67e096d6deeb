"""Plans one packing for each weight, however many kernels of a bundle read it.

A weight is packed for its kernel's variant. So tasks that read one weight should take one variant,
and an embedding whose table is also a product's weight should read that product's panels.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from math import inf

from tvm import DataType, s_tir

from tunemill.backends.cpu.embedding import WIDENED, PackedEmbedding
from tunemill.backends.cpu.product import CpuProduct
from tunemill.backends.spaces import DesignSpace, implementation_of, kernel_of
from tunemill.compile.constants import elements
from tunemill.compile.selection import Selected
from tunemill.database.database import Database
from tunemill.extract.embeddings import takes_rows
from tunemill.extract.fingerprints import fingerprint
from tunemill.extract.lowered import KernelCall, LoweredGraph
from tunemill.extract.views import Concatenation, View
from tunemill.importer.segments import RelaxSegment
from tunemill.kernels.generic import Generic
from tunemill.kernels.tasks import Task
from tunemill.kernels.variant import Variant
from tunemill.targets.target import Target

_LOG = logging.getLogger(__name__)

_MOST_SLOWDOWN = 1.05
"""Of a kernel that leaves its fastest variant, and of a bundle whose embeddings read panels."""
_FEW_BYTES = 1 << 16
"""A copy of fewer weights is not worth any speed."""
_FLOPS_PER_BYTE = 8
"""As many as take the time of reading a byte from memory."""
_FLOPS_PER_PACKED_ELEMENT = 128
"""As many as take the time of gathering one element from a panel: each has its own cache line."""


@dataclass(frozen=True)
class _Use:
    call: KernelCall
    graph: LoweredGraph
    segment: RelaxSegment

    @property
    def task(self) -> Task:
        return self.graph.tasks[self.call.task]

    @property
    def matrices(self) -> list[View]:
        """Those that it packs. Merged siblings have one each."""
        view = self.call.inputs[1]
        source, (groups, *sizes) = view.buffer.source, view.shape
        if isinstance(source, Concatenation) and len(source.parts) == groups > 1:
            return [part.reshape((1, *sizes)) or part for part in source.parts]
        return [view]


class Packings:
    def __init__(
        self,
        segments: Sequence[RelaxSegment],
        graphs: Mapping[str, LoweredGraph],
        target: Target,
        database: Database | None,
        excluded_methods: Collection[str] = (),
    ) -> None:
        self._target, self._database, self._excluded = target, database, excluded_methods
        self._weights = {segment.name: segment.weights() for segment in segments}
        self._uses = [
            _Use(call, graphs[segment.name], segment)
            for segment in segments
            for call in graphs[segment.name].calls
        ]
        self._variants: dict[str, str] = {}
        for uses in self._sharing_groups():
            self._variants |= self._common_variants(uses)

    def variant(self, task: Task) -> str | None:
        """None if the task is free to take its fastest."""
        return self._variants.get(task.id)

    def with_shared_table(self, kernel: Selected) -> Selected:
        """A tied embedding reads its product's panels. It has no knobs, so no tuning is lost."""
        if (packed := self._embeddings.get(kernel.task.id)) is None:
            return kernel
        sch = s_tir.Schedule(packed.workload())
        DesignSpace(packed).apply(sch, {})
        return replace(kernel, implementation=packed, function=sch.mod["main"])

    @cached_property
    def _readers(self) -> dict[Hashable, list[_Use]]:
        """The calls that pack each matrix, by its type and fingerprint."""
        readers: dict[Hashable, list[_Use]] = defaultdict(list)
        for use in self._uses:
            if Variant.named(use.task.variants[0]).panel and use.call.inputs[1].is_constant:
                for matrix in use.matrices:
                    weights = self._weights[use.segment.name]
                    readers[matrix.dtype, fingerprint(matrix, weights)].append(use)
        return readers

    def _sharing_groups(self) -> list[list[_Use]]:
        """A task has one variant for all its calls, so it joins the groups of all its weights."""
        groups: list[tuple[set[str], list[_Use]]] = []
        for uses in self._readers.values():
            tasks = {use.call.task for use in uses}
            met = [group for group in groups if group[0] & tasks]
            groups = [group for group in groups if not group[0] & tasks]
            earlier = [use for _, others in met for use in others]
            groups.append((tasks.union(*(ids for ids, _ in met)), earlier + uses))
        return [uses for _, uses in groups]

    def _common_variants(self, uses: Sequence[_Use]) -> dict[str, str]:
        """By task: the fewest variants that cost no real speed, and of those the fastest."""
        tasks = {use.call.task: use for use in uses}
        sampled = {use.call.task for use in uses if use.segment.gives_tasks}
        weight = uses[0].call.inputs[1]
        is_small = weight.footprint * DataType(weight.dtype).itemsize < _FEW_BYTES
        timed = {id: self._latencies(use, with_rivals=len(tasks) > 1) for id, use in tasks.items()}
        measured = {name for times in timed.values() for name in times}
        refused = {Variant.named(name).method for name in measured if not self._suits(name, uses)}

        def allowed(names: Iterable[str]) -> list[str]:
            return [name for name in names if Variant.named(name).method not in refused]

        options: dict[str, dict[str, float]] = {}
        for id, use in tasks.items():
            times = self._latencies(use, with_rivals=True) if refused else timed[id]
            times = {name: times[name] for name in allowed(times)}
            slowdowns = _relative(times or self._estimates(use.task, allowed(measured)))
            # Between its samples, a dynamic bundle promises no static bundle's speed.
            limit = inf if id not in sampled and not times else 1 if is_small else _MOST_SLOWDOWN
            options[id] = {name: each for name, each in slowdowns.items() if each <= limit}

        def cost(chosen: Mapping[str, str]) -> tuple[float, float]:
            slowdowns = {id: options[id][variant] for id, variant in chosen.items()}
            return sum(slowdowns[id] for id in chosen if id in sampled), sum(slowdowns.values())

        chosen = min(_smallest_covers(options), key=cost)
        if len(variants := sorted(set(chosen.values()))) > 1 and not is_small:
            names = ", ".join(tasks[id].task.name for id in tasks if id in sampled)
            _LOG.info("%s share weights, but for speed take %s", names, " and ".join(variants))
        return chosen

    def _latencies(self, use: _Use, with_rivals: bool) -> dict[str, float]:
        """By variant; empty if the task is not tuned. Rivals need the whole database to be read."""
        database, target = self._database, self._target
        for id in (use.call.task, *use.graph.equivalents.get(use.call.task, ())):
            if database and (search := database.best_search(id, target)) and search.winner:
                trials = {search.winner.variant: search.winner.id}
                trials |= database.finalists(id, target) if with_rivals else {}
                return {variant: search.finalists[trial] for variant, trial in trials.items()}
        return {}

    def _suits(self, variant: str, uses: Sequence[_Use]) -> bool:
        """A method that is no default must serve every use, or its larger packing would come on
        top of another."""
        if Variant.named(variant).method in self._excluded:
            return False
        if Variant.named(variant).may_be_default:
            return True
        for use in uses:
            task, weights = use.task, self._weights[use.segment.name]
            if variant not in task.variants:
                _LOG.info("no kernel that shares weights with %s takes %s", task.name, variant)
                return False
            weight = elements(use.call.inputs[1], weights)
            if not implementation_of(task, variant, self._target).suits(weight):
                _LOG.info("%s does not take %s, which its weights do not suit", task.name, variant)
                return False
        return True

    def _estimates(self, task: Task, measured: Collection[str]) -> dict[str, float]:
        """A rough time for each variant. Where there is none, only the default is known as fast."""
        default, *others = (implementation_of(task, name, self._target) for name in task.variants)
        others = [
            each for each in others if each.variant.may_be_default or str(each.variant) in measured
        ]
        try:
            least = default.cycles()
        except NotImplementedError:
            return dict.fromkeys(task.variants, 2.0) | {task.variants[0]: 1.0}
        return {str(each.variant): max(each.cycles(), least) for each in (default, *others)}

    @cached_property
    def _embeddings(self) -> dict[str, PackedEmbedding]:
        """By task. Tables of one shape may meet in a task, so they are all packed alike."""
        alike = defaultdict(list)
        for use in self._uses:
            if use.task.family == Generic.FAMILY and takes_rows(kernel_of(use.task)):
                table = use.call.inputs[0]
                alike[table.shape, table.dtype].append(use)
        work = sum(
            use.task.flops + _FLOPS_PER_BYTE * use.task.bytes
            for use in self._uses
            if use.task.family != Generic.FAMILY
        )
        packed = {}
        for uses in alike.values():
            if (tie := next((tie for use in uses for tie in self._ties(use)), None)) is None:
                continue
            gathered = sum(use.call.outputs[0].size for use in uses)
            if gathered * _FLOPS_PER_PACKED_ELEMENT > (_MOST_SLOWDOWN - 1) * work:
                _LOG.info("%s keeps its own copy of a tied table, for speed", uses[0].task.name)
                continue
            product, transposed = tie
            form = product.variant, transposed, product.word, product.kernel.operands[1].dtype
            for use in uses:
                kernel = Generic.model_validate(use.task.kernel)
                packed[use.call.task] = PackedEmbedding(kernel, self._target, *form)
        return packed

    def _ties(self, embedding: _Use) -> Iterator[tuple[CpuProduct, bool]]:
        """The products that pack its table, and whether they take it transposed."""
        table, weights = embedding.call.inputs[0], self._weights[embedding.segment.name]
        for transposed in (True, False):
            matrix = table.group([], [1], [0]) if transposed else table.group([], [0], [1])
            key, dtypes = fingerprint(matrix, weights), WIDENED.get(table.dtype, (table.dtype,))
            for use in (use for dtype in dtypes for use in self._readers.get((dtype, key), ())):
                product = implementation_of(use.task, self._variants[use.call.task], self._target)
                if type(product) is CpuProduct:
                    yield product, transposed


def _relative(times: Mapping[str, float]) -> dict[str, float]:
    return {variant: time / min(times.values()) for variant, time in times.items()}


def _fastest(times: Mapping[str, float], among: Sequence[str]) -> str:
    return min((variant for variant in times if variant in among), key=times.__getitem__)


def _smallest_covers(options: Mapping[str, Mapping[str, float]]) -> list[dict[str, str]]:
    """For each smallest set of variants that serves all tasks: every task's fastest in that set."""
    variants = list(dict.fromkeys(name for each in options.values() for name in each))
    for count in range(1, len(variants) + 1):
        covers = [
            {id: _fastest(own, some) for id, own in options.items()}
            for some in combinations(variants, count)
            if not any(own.keys().isdisjoint(some) for own in options.values())
        ]
        if covers:
            return covers
    raise AssertionError("every task has a variant")
