"""The reference pipeline without heedmap: a tuned DataLoader loop, followed by torchmil.

    python benchmarks/peers.py embed IMAGE_DIRECTORY OUTPUT_DIRECTORY
    python benchmarks/peers.py train-ct PREDICTIONS.csv

It runs as a separate process, so that its time includes imports, as heedmap's does.
"""

import copy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import DATA_DIRECTORY
from openslide import OpenSlide
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from transformers import AutoModel

from heedmap.utils.concurrency.threads import count_cpus
from heedmap.utils.devices import select_fast_dtype

ENCODER = "facebook/dinov2-small"
IMAGE_SIZE = 224
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class ImageDataset(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        return np.array(image.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR))


class TileDataset(Dataset):
    """Level-0 tiles, each specified as `(slide_path, top_left_corner)`."""

    def __init__(self, tiles):
        self.tiles = tiles
        self.slides_by_path = {}

    def __len__(self):
        return len(self.tiles)

    def __getitem__(self, index):
        path, corner = self.tiles[index]
        if path not in self.slides_by_path:
            self.slides_by_path[path] = OpenSlide(path)
        region = self.slides_by_path[path].read_region(corner, 0, (IMAGE_SIZE, IMAGE_SIZE))
        return np.array(region.convert("RGB"))


class HiddenStateEncoder(torch.nn.Module):
    def __init__(self, model_name, token_index):
        super().__init__()
        self.model = AutoModel.from_pretrained(model_name)
        self.token_index = token_index

    def forward(self, pixels):
        return self.model(pixels).last_hidden_state[:, self.token_index]


@torch.inference_mode()
def encode_batches(dataset, model, *, should_use_half_precision=True):
    """Yield batches of float16 features. `should_use_half_precision` applies only on a CPU."""
    has_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if has_gpu else "cpu")
    if has_gpu:
        dtype = torch.float16
    else:
        dtype = select_fast_dtype(device) if should_use_half_precision else torch.float32
    cpu_count = count_cpus()
    worker_count = cpu_count - 2 if cpu_count > 4 else cpu_count
    batch_size = 128 if has_gpu else 16
    loader = DataLoader(dataset, batch_size, num_workers=worker_count, pin_memory=has_gpu)
    model = copy.deepcopy(model).eval().to(device, dtype)
    mean, std = 255 * torch.tensor([MEAN, STD], device=device)[..., None, None]
    for batch in loader:
        pixels = batch.to(device, non_blocking=True).permute(0, 3, 1, 2).float()
        yield model(pixels.sub_(mean).div_(std).to(dtype)).half().cpu()


def save_image_features(paths, model, output_directory, **options):
    batches = encode_batches(ImageDataset(paths), model, **options)
    features_per_image = (features for batch in batches for features in batch)
    for path, features in zip(paths, features_per_image, strict=True):
        np.save(output_directory / path.stem, features.numpy())


def train_torchmil_folds(
    model_class, bags, build_adjacency, labels, folds, *, epoch_count, batch_size
):
    """Train a torchmil model per fold with Adam at a learning rate of 1e-3.

    Args:
        bags: One (instances, feature_dim) tensor per case.
        build_adjacency: Maps an instance count to an adjacency matrix, or is None for no graph.

    Returns:
        The out-of-fold logit and the attention values of each bag.
    """
    logits = np.zeros(len(bags))
    attention = [None] * len(bags)
    for fold in np.unique(folds):
        torch.manual_seed(fold)
        model = model_class((bags[0].shape[1],))
        training_indices = torch.tensor(np.flatnonzero(folds != fold))
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)
        for _ in range(epoch_count):
            for batch_indices in training_indices[torch.randperm(len(training_indices))].split(
                batch_size
            ):
                batch = [bags[index].float() for index in batch_indices]
                features = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True)
                max_length = features.shape[1]
                lengths = torch.tensor([len(bag) for bag in batch])
                inputs = {"mask": torch.arange(max_length) < lengths[:, None]}
                if build_adjacency:
                    inputs["adj"] = build_adjacency(max_length).expand(len(batch), -1, -1)
                targets = torch.tensor(labels[batch_indices.numpy()], dtype=torch.float32)
                optimizer.zero_grad()
                sum(model.compute_loss(targets, features, **inputs)[1].values()).backward()
                optimizer.step()
        with torch.no_grad():
            for index in np.flatnonzero(folds == fold):
                logit, scores = model.eval().predict(bags[index].float()[None])
                logits[index], attention[index] = logit.item(), scores[0].numpy()
    return logits, attention


def build_chain_adjacency(instance_count):
    """Return the symmetrically normalized adjacency matrix that torchmil's KL term expects."""
    edge_weights = torch.ones(instance_count - 1)
    adjacency = edge_weights.diag(1) + edge_weights.diag(-1)
    scale = adjacency.sum(1).rsqrt()
    return scale[:, None] * adjacency * scale


def list_ct_files():
    """Return the ordered slice files of each head CT scan, by scan id."""
    return {
        int(directory.name): sorted(directory.glob("*.jpg"), key=lambda path: int(path.stem))
        for directory in sorted((DATA_DIRECTORY / "head-ct" / "scans").iterdir())
    }


def encode_ct_bags():
    paths_by_scan = list_ct_files()
    dataset = ImageDataset([path for paths in paths_by_scan.values() for path in paths])
    features = torch.cat([*encode_batches(dataset, HiddenStateEncoder(ENCODER, 0))])
    slice_counts = [len(paths) for paths in paths_by_scan.values()]
    return dict(zip(paths_by_scan, features.split(slice_counts), strict=True))


def train_ct_smooth_abmil(bags_by_scan, predictions):
    """Train on the folds and labels in one finding's rows of a validation `predictions.csv`."""
    from torchmil.models import ProbSmoothABMIL

    bags = [bags_by_scan[scan_id] for scan_id in predictions["case"]]
    labels, folds = (predictions[name].to_numpy() for name in ("label", "fold"))
    return train_torchmil_folds(
        ProbSmoothABMIL, bags, build_chain_adjacency, labels, folds, epoch_count=30, batch_size=8
    )


if __name__ == "__main__":
    if sys.argv[1] == "embed":
        patch_encoder = HiddenStateEncoder(ENCODER, slice(1, None))
        save_image_features(sorted(Path(sys.argv[2]).iterdir()), patch_encoder, Path(sys.argv[3]))
    else:
        ct_bags = encode_ct_bags()
        for _, rows in pd.read_csv(sys.argv[2]).groupby("finding"):
            train_ct_smooth_abmil(ct_bags, rows)
