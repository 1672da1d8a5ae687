"""Loading of training batches, with bags and graphs cached on the device up to a budget."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from itertools import starmap
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from heedmap.data.bag import Bag
from heedmap.data.case import Case
from heedmap.features.bag_store import BagStore
from heedmap.layouts import find_bag_neighbor_pairs, group_bag_into_blocks, iter_bag_subsamples
from heedmap.layouts.layout import SubsamplingMethod
from heedmap.nn.bag_layout import BagLayout, batch_by_length, pad_bags
from heedmap.utils.concurrency.threads import prefetch_results
from heedmap.utils.devices import compute_device_budget

_MERGE_PATTERNS = ((0, 0), (1, 1), (0, 1), (1, 0))
"""(axis, grid offset) of each pattern for merging neighboring instances."""

_MAX_PREFETCH_BAG_RATIO = 3
_GRAPH_BYTES_PER_INSTANCE = 48
"""The approximate size of an instance's eight neighbor entries."""


BatchSpec = tuple[NDArray[np.intp], int | None]
"""Case indices, and the subsampling seed or None for complete bags."""


class Batch(NamedTuple):
    """A batch's case indices, on the host and the device, and its inputs and layout on the device.

    Attributes:
        has_annotations: Whether it is used with annotations, which rules out geometric
            augmentation.
    """

    case_indices: NDArray[np.intp]
    device_case_indices: Tensor
    inputs: list[Tensor]
    layout: BagLayout
    has_annotations: bool = False


class _Subsample(NamedTuple):
    """One subsampling pattern of a bag, and the layout of the result.

    Attributes:
        rows, device_rows: The selected rows, or the rows to merge in block order, on the host and
            on the device.
        block_offsets: The start of each block in `rows`, or None if rows are not merged.
    """

    rows: NDArray[np.intp]
    device_rows: Tensor
    block_offsets: Tensor | None
    layout: BagLayout

    def subsample_rows(self, values: Tensor) -> Tensor:
        if self.block_offsets is None:
            return values[self.device_rows]
        return functional.embedding_bag(self.device_rows, values, self.block_offsets, mode="mean")


class _Graph(NamedTuple):
    """A bag's layout and subsampling patterns. Bags with the same grid share one."""

    layout: BagLayout
    subsamples: list[_Subsample]


class BatchLoader(nn.Module):
    """Loads the features of a frozen encoder. Fine-tuning uses the subclass `ImageBatchLoader`.

    Args:
        instance_counts: The number of instances of each case.
        subsampling: How a training step subsamples each bag, on a grid that shifts between steps.
    """

    def __init__(
        self,
        store: BagStore,
        cases: Sequence[Case],
        instance_counts: NDArray,
        device: torch.device,
        *,
        subsampling: SubsamplingMethod | None = None,
    ) -> None:
        super().__init__()
        self.store = store
        self.cases = cases
        self.instance_counts = instance_counts
        self.subsampling = subsampling
        self.device = device
        self.budget = compute_device_budget(device)
        self.rows_per_batch = self.budget.max_rows
        self.reader_thread_count = self.budget.reader_thread_count
        self._inputs_by_case: dict[int, Tensor] = {}
        self._graphs_by_case: dict[int, _Graph] = {}
        self._graphs_by_digest: dict[tuple[int, bytes], _Graph] = {}
        # Graphs are small and slow to build, so they have priority in the cache.
        graph_cache_bytes = min(
            _GRAPH_BYTES_PER_INSTANCE
            * int(instance_counts.sum())
            * (2 if subsampling == "pick" else 1),
            self.budget.max_cache_bytes * 3 // 4,
        )
        self._free_cache_bytes = {
            "graphs": graph_cache_bytes,
            "inputs": self.budget.max_cache_bytes - graph_cache_bytes,
        }
        self._lock = threading.Lock()

    @property
    def subsampling_factor(self) -> int:
        """The approximate factor by which a training step reduces a bag's instance count."""
        return {None: 1, "merge": 2, "pick": 4}[self.subsampling]

    def split_into_batches(
        self, case_indices: NDArray[np.intp], *, is_training: bool
    ) -> list[NDArray[np.intp]]:
        """Split a step's cases into batches of similar length and bounded size."""
        max_rows = self.rows_per_batch * (self.subsampling_factor if is_training else 1)
        return [
            case_indices[batch]
            for batch in batch_by_length(self.instance_counts[case_indices], max_rows)
        ]

    def iter_batches(self, batch_specs: Iterable[BatchSpec]) -> Iterator[Batch]:
        """Load the batches in order, prefetching them in threads where possible."""
        # Very large bags are not prefetched, so that only one is in memory at a time.
        if (
            not self.reader_thread_count
            or self.instance_counts.max() > _MAX_PREFETCH_BAG_RATIO * self.rows_per_batch
        ):
            return starmap(self.load_batch, batch_specs)
        buffer_size = self.reader_thread_count + 1
        return prefetch_results(
            lambda batch_spec: self.load_batch(*batch_spec),
            batch_specs,
            buffer_size=buffer_size,
            thread_count=self.reader_thread_count,
        )

    def forward(self, batch: Batch) -> Tensor:
        """Return the features, (bags, instances, feature_dim)."""
        return batch.inputs[0]

    def load_batch(self, case_indices: NDArray[np.intp], seed: int | None) -> Batch:
        inputs, layouts = zip(
            *(self._load_case(case_index, seed) for case_index in case_indices.tolist()),
            strict=True,
        )
        device_case_indices = torch.from_numpy(case_indices).to(self.device)
        return Batch(
            case_indices,
            device_case_indices,
            self._collate_inputs([*inputs]),
            BagLayout.from_layouts(layouts),
        )

    def subsample_values(self, case_index: int, seed: int | None, values: Tensor) -> Tensor:
        """Subsample (instances, columns) values as `load_batch` subsamples that case's bag."""
        graph = self._graphs_by_case.get(case_index)
        graph = graph or self._build_graph(case_index, self._read_bag(case_index))
        subsample = _select_subsample(graph, seed)
        return subsample.subsample_rows(values) if subsample else values

    def _collate_inputs(self, inputs: list[Tensor]) -> list[Tensor]:
        return [pad_bags(inputs)]

    def _read_bag(self, case_index: int) -> Bag:
        return self.store.read_required_bag(self.cases[case_index])

    def _load_case(self, case_index: int, seed: int | None) -> tuple[Tensor, BagLayout]:
        inputs = self._inputs_by_case.get(case_index)
        graph = self._graphs_by_case.get(case_index)
        if inputs is None and graph:
            subsample = _select_subsample(graph, seed)
            if subsample and subsample.block_offsets is None:
                rows = self.store.read_rows(self.cases[case_index], subsample.rows)
                return torch.from_numpy(rows).to(self.device), subsample.layout
        if inputs is None or graph is None:
            bag = self._read_bag(case_index)
            graph = graph or self._build_graph(case_index, bag)
            if inputs is None:
                inputs = self._load_inputs(case_index, bag).to(self.device)
                if self._reserve_cache_bytes("inputs", inputs.nbytes):
                    self._inputs_by_case[case_index] = inputs
        subsample = _select_subsample(graph, seed)
        return (
            (subsample.subsample_rows(inputs), subsample.layout)
            if subsample
            else (inputs, graph.layout)
        )

    def _build_graph(self, case_index: int, bag: Bag) -> _Graph:
        pairs = find_bag_neighbor_pairs(bag)
        length = len(bag.source_index)
        cells: NDArray
        if self.subsampling:
            steps = np.array([geometry.step for geometry in bag.geometries])
            cells = bag.coords // steps[bag.source_index]
        else:
            cells = pairs[:0]
        key = length, xxhash.xxh3_128_digest(pairs.tobytes() + cells.tobytes())
        if not (graph := self._graphs_by_digest.get(key)):
            graph = _Graph(
                BagLayout.of([length], [pairs]).to(self.device), [*self._iter_subsamples(bag)]
            )
            byte_count = graph.layout.nbytes + sum(
                subsample.layout.nbytes for subsample in graph.subsamples
            )
            if not self._reserve_cache_bytes("graphs", byte_count):
                return graph
        self._graphs_by_digest[key] = self._graphs_by_case[case_index] = graph
        return graph

    def _iter_subsamples(self, bag: Bag) -> Iterator[_Subsample]:
        def create_subsample(
            rows: NDArray, block_offsets: NDArray | None, pairs: NDArray
        ) -> _Subsample:
            layout = BagLayout.of([len(rows if block_offsets is None else block_offsets)], [pairs])
            device_offsets = (
                None if block_offsets is None else torch.from_numpy(block_offsets).to(self.device)
            )
            device_rows = torch.from_numpy(rows).to(self.device)
            return _Subsample(rows, device_rows, device_offsets, layout.to(self.device))

        if self.subsampling == "pick":
            yield from (
                create_subsample(rows, None, pairs) for rows, pairs in iter_bag_subsamples(bag)
            )
        elif self.subsampling == "merge":
            for axis, shift in _MERGE_PATTERNS:
                blocks, pairs = group_bag_into_blocks(bag, axis, shift)
                block_sizes = np.bincount(blocks)
                yield create_subsample(
                    blocks.argsort(kind="stable"), block_sizes.cumsum() - block_sizes, pairs
                )

    def _reserve_cache_bytes(self, cache_name: str, byte_count: int) -> bool:
        with self._lock:
            has_capacity = byte_count <= self._free_cache_bytes[cache_name]
            if has_capacity:
                self._free_cache_bytes[cache_name] -= byte_count
        return has_capacity

    def _load_inputs(self, case_index: int, bag: Bag) -> Tensor:
        return torch.from_numpy(bag.features)


def _select_subsample(graph: _Graph, seed: int | None) -> _Subsample | None:
    if not graph.subsamples or seed is None:
        return None
    return graph.subsamples[seed % len(graph.subsamples)]
