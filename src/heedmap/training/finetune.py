"""Fine-tuning of the encoder with Accelerate, from a head trained on its frozen features."""

import logging
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import xxhash
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

from heedmap.data.bag import Bag
from heedmap.encoders.encoder import Encoder
from heedmap.features.bag_store import CaseLostError, require_readable_case
from heedmap.features.cached_bag_store import CachedBagStore
from heedmap.io.scans import open_scan
from heedmap.layouts import LAYOUTS, compute_cell_indices
from heedmap.nn.bag_layout import pad_bags
from heedmap.storage.cache import get_entry_path
from heedmap.training.batch_loader import Batch, BatchLoader
from heedmap.training.engine import TrainingEngine
from heedmap.training.fitting import FoldFitter, TrainingResult
from heedmap.training.splits import FoldPlan
from heedmap.utils.array_types import ImageArray
from heedmap.utils.devices import select_fast_dtype
from heedmap.utils.errors import import_extra
from heedmap.utils.files import write_file
from heedmap.utils.imaging import average_images, resize_image
from heedmap.utils.progress import log

_PIXELS_PER_CHUNK = 4500 * 14**2


class AccelerateEngine(TrainingEngine):
    """Trains in one of the processes of `accelerate launch`, or in a single process.

    Each process gets a disjoint shard of every step's cases, so none is repeated to pad a batch.
    """

    def __init__(self, device: torch.device) -> None:
        accelerate = import_extra("accelerate", extra="finetune")
        dtype = select_fast_dtype(device)
        mixed_precision = (
            "bf16" if dtype == torch.bfloat16 else "fp16" if device.type == "cuda" else "no"
        )
        # The backbone's final norm and classifier get no gradient, and its buffers are constant.
        ddp_options = accelerate.DistributedDataParallelKwargs(
            find_unused_parameters=True, broadcast_buffers=False
        )
        self._accelerator = accelerate.Accelerator(
            cpu=device.type == "cpu", mixed_precision=mixed_precision, kwargs_handlers=[ddp_options]
        )
        self._process_count = self._accelerator.num_processes
        is_distributed_gpu = self._process_count > 1 and device.type != "cpu"
        process_device = self._accelerator.device if is_distributed_gpu else device
        super().__init__(process_device, is_main_process=self._accelerator.is_main_process)
        if not self.is_main_process:
            log.setLevel(logging.ERROR)

    def prepare_training(
        self, network: nn.Module, optimizer: Optimizer
    ) -> tuple[nn.Module, Optimizer]:
        self._accelerator.free_memory()  # Releases the previous fold's objects.
        return self._accelerator.prepare(network, optimizer, device_placement=[False, False])

    def select_shard(self, case_indices: np.ndarray) -> np.ndarray:
        return case_indices[self._accelerator.process_index :: self._process_count]

    def accumulate_gradients(self, network: nn.Module) -> AbstractContextManager:
        return self._accelerator.no_sync(network)

    def backward(self, loss: Tensor) -> None:
        # Accelerate averages gradients over the processes, but the loss is a sum.
        self._accelerator.backward(loss * self._process_count)

    def reduce_sum(self, tensor: Tensor) -> Tensor:
        return self._accelerator.reduce(tensor, "sum")


class ImageBatchLoader(BatchLoader):
    """Loads the images instead of cached features, and runs the encoder with gradients."""

    def __init__(self, frozen_loader: BatchLoader, store: CachedBagStore) -> None:
        super().__init__(
            store, frozen_loader.cases, frozen_loader.instance_counts, frozen_loader.device
        )
        self.reader_thread_count = max(1, self.reader_thread_count)
        self.preprocessing = store.preprocessing
        spec = store.spec
        self.encoder = Encoder.from_spec(spec)
        self.encoder.backbone.get_trainable_module().requires_grad_(True)
        self.frames_per_chunk = max(1, _PIXELS_PER_CHUNK // spec.size**2)
        self.layout = LAYOUTS[spec.kind]
        instances_per_frame = self.layout.count_instances_per_frame(spec.grid_size)
        self.rows_per_batch = self.frames_per_chunk * instances_per_frame
        self._instance_rows_by_case: dict[int, Tensor] = {}

    def forward(self, batch: Batch) -> Tensor:
        # Annotations and a volume's instances are tied to positions, which must not move.
        should_apply_affine = not batch.has_annotations and self.encoder.spec.kind != "voxels"
        images = [frames.float() for frames in batch.inputs]
        if self.training:
            images = [
                augment_images(frames, should_apply_affine=should_apply_affine) for frames in images
            ]
        pixels = self.encoder.normalize_images(torch.cat(images))
        chunks = pixels.split(self.frames_per_chunk)
        self.encoder.eval()
        if len(chunks) > 1 and torch.is_grad_enabled():
            chunk_features = [
                checkpoint(self.encoder, chunk, use_reentrant=False) for chunk in chunks
            ]
        else:
            chunk_features = [self.encoder(chunk) for chunk in chunks]
        bags = self.layout.build_head_features(torch.cat(chunk_features)).split([*map(len, images)])
        pairs = zip(batch.case_indices.tolist(), bags, strict=True)
        return pad_bags(
            [
                bag.flatten(0, 1)[self._instance_rows_by_case[case_index]]
                for case_index, bag in pairs
            ]
        )

    def _collate_inputs(self, inputs: list[Tensor]) -> list[Tensor]:
        return inputs

    def _load_inputs(self, case_index: int, bag: Bag) -> Tensor:
        spec = self.encoder.spec
        images: list[ImageArray] = []
        rows = []
        with require_readable_case(self.cases[case_index]):
            for source_index, source in enumerate(self.cases[case_index].sources):
                scan = open_scan(source, self.preprocessing)
                geometry = bag.geometries[source_index]
                slabs = self.layout.split_into_slabs(len(scan.coords))
                cell_indices = compute_cell_indices(
                    geometry, bag.coords[bag.source_index == source_index]
                )
                shape = (
                    (spec.grid_size, spec.grid_size, len(slabs))
                    if self.layout.is_gridded
                    else (len(slabs),)
                )
                row_offset = len(images) * self.layout.count_instances_per_frame(spec.grid_size)
                rows.append(
                    row_offset
                    + np.ravel_multi_index(
                        [*cell_indices.T], shape[: cell_indices.shape[1]], order="F"
                    )
                )
                for slab in slabs:
                    frames = (frame for frame in map(scan.read_frame, slab) if frame is not None)
                    resized = [resize_image(frame, spec.size, spec.size) for frame in frames]
                    images.append(average_images(resized))
        self._instance_rows_by_case[case_index] = torch.from_numpy(np.concatenate(rows)).to(
            self.device
        )
        return torch.from_numpy(np.stack([self.encoder.prepare_image(image) for image in images]))


def augment_images(images: Tensor, *, should_apply_affine: bool) -> Tensor:
    """Apply random brightness and contrast, and optionally rotation, zoom and translation.

    All of a case's (frames, 3, size, size) images get the same transform. They are never mirrored,
    since laterality matters in anatomy.
    """
    angle, zoom, shift_x, shift_y, contrast, brightness = (torch.rand(6) * 2 - 1).tolist()
    if should_apply_affine:
        radians = math.radians(7 * angle)
        scale = 1 + 0.1 * zoom
        cos, sin = math.cos(radians) * scale, math.sin(radians) * scale
        matrix = images.new_tensor([[cos, -sin, 0.08 * shift_x], [sin, cos, 0.08 * shift_y]])
        grid = functional.affine_grid(matrix.expand(len(images), 2, 3), [*images.shape], False)
        images = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    adjusted = (images - 128) * (1 + 0.15 * contrast) + 128 + 15 * brightness
    return adjusted.clamp(0, 255)


def finetune_folds(
    fitter: FoldFitter, frozen_loader: BatchLoader, plans: Sequence[FoldPlan]
) -> TrainingResult:
    """Train each fold with a separate copy of the encoder.

    The head is first trained with the encoder frozen, since the gradients of a randomly initialized
    head would destroy the pretrained features.
    """
    store = frozen_loader.store
    config = fitter.config
    engine = fitter.engine
    assert isinstance(store, CachedBagStore)
    # The frozen stage is fast, so every process runs all of it.
    local_engine = TrainingEngine(engine.device, is_main_process=engine.is_main_process)
    warm_start_fitter = replace(fitter, config=config.to_warm_start_config(), engine=local_engine)
    finetuning_config = config.to_finetuning_config(fitter.feature_dim)
    result = TrainingResult([], [], [])
    for fold_index, plan in enumerate(plans):
        head = fitter.create_head(fitter.sample_feature_statistics(store, [plan]), [plan])
        (snapshot,), warm_start_history = warm_start_fitter.train_head(head, frozen_loader, [plan])
        head.load_state_dict(snapshot.head_state)
        loader = ImageBatchLoader(frozen_loader, store)
        (snapshot,), finetuning_history = replace(fitter, config=finetuning_config).train_head(
            head, loader, [plan]
        )
        loader.load_state_dict(snapshot.loader_state)
        path = _save_encoder(loader.encoder, store.cache_directory)
        finetuned_store = replace(store, finetuned_weights_path=path)
        if failures := finetuned_store.prepare_bags(frozen_loader.cases):
            raise CaseLostError(failures[0])
        statistics = fitter.sample_feature_statistics(finetuned_store, [plan])
        result.folds.append(fitter.finalize_fold(snapshot, plan, statistics, finetuned_store))
        result.finetuned_encoder_paths.append(path)
        finetuning_history = [
            row._replace(step=warm_start_history[-1].step + row.step) for row in finetuning_history
        ]
        result.history_rows.extend(
            row._replace(fold=fold_index) for row in warm_start_history + finetuning_history
        )
    return result


def _save_encoder(encoder: Encoder, cache_directory: Path) -> Path:
    """Write the encoder's weights to the cache, keyed by their digest."""
    state = encoder.backbone.module.state_dict()
    content = save({name: tensor.cpu().contiguous().clone() for name, tensor in state.items()})
    path = get_entry_path(["encoder", xxhash.xxh3_128_hexdigest(content)], ".pt", cache_directory)
    write_file(path, content)
    return path
