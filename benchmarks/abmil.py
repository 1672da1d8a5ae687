"""Speed and Monte Carlo error of ProbSmoothABMIL versus torchmil's, with identical settings."""

import torch
from common import print_row, time_interleaved
from torchmil.models import ProbSmoothABMIL as TorchmilProbSmoothABMIL

from heedmap.nn import ProbSmoothABMIL, neighbour_graph
from heedmap.nn.sampling import sample_weighted_means

BATCH_SHAPES = [(32, 40, 768), (1, 1_000, 1_024), (1, 10_000, 1_024)]


def benchmark_speed(bag_count, instance_count, feature_dim):
    features = torch.randn(bag_count, instance_count, feature_dim)
    labels = torch.randint(2, (bag_count,)).float()
    mask = torch.ones(bag_count, instance_count, dtype=torch.bool)
    sparse_graph = torch.stack([neighbour_graph(range(instance_count))] * bag_count).coalesce()
    peer_model = TorchmilProbSmoothABMIL((feature_dim,))
    heedmap_model = ProbSmoothABMIL((feature_dim,))
    heedmap_model.load_state_dict(peer_model.state_dict())
    models = (peer_model, heedmap_model)

    def create_training_step(model, adjacency):
        optimizer = torch.optim.Adam(model.parameters(), 1e-4)

        def run_step():
            optimizer.zero_grad()
            losses = model.train().compute_loss(labels, features, adjacency, mask)[1]
            sum(losses.values()).backward()
            optimizer.step()

        return run_step

    def create_prediction_step(model):
        return torch.no_grad()(lambda: model.eval().predict(features))

    steps_by_workload = {
        "training step, sparse graph": [
            create_training_step(model, sparse_graph) for model in models
        ],
        "training step, dense graph": [
            create_training_step(model, sparse_graph.to_dense()) for model in models
        ],
        "predict": [create_prediction_step(model) for model in models],
    }
    round_count = 7 if instance_count > 1000 else 31
    for workload, steps in steps_by_workload.items():
        peer_seconds, heedmap_seconds = time_interleaved(*steps, round_count=round_count)
        print_row(
            f"{bag_count} × {instance_count:,} × {feature_dim:,}",
            workload,
            f"{peer_seconds * 1e3:.1f}",
            f"{heedmap_seconds * 1e3:.1f}",
            f"{peer_seconds / heedmap_seconds:.1f}×",
        )


def measure_sampling_error(instance_count, sd, sample_count=1000, trial_count=60):
    """Return the RMSE of the mean logit with independent draws, and with heedmap's noise bank."""

    def sample_independently(mean, scores):
        logits = mean + sd * torch.randn(sample_count, instance_count)
        return (logits.softmax(1) * scores).sum(1).mean()

    errors = []
    for _ in range(trial_count):
        mean, scores = torch.randn(2, 1, instance_count)
        reference = sum(sample_independently(mean, scores) for _ in range(60)) / 60
        heedmap_estimate = sample_weighted_means(
            mean,
            torch.full_like(mean, sd),
            scores[..., None],
            sample_count,
            should_shuffle_noise=True,
        ).mean()
        errors.append(
            [sample_independently(mean, scores) - reference, heedmap_estimate - reference]
        )
    return torch.tensor(errors).square().mean(0).sqrt().tolist()


if __name__ == "__main__":
    torch.manual_seed(0)
    print_row("bags × instances × features", "workload", "torchmil, ms", "heedmap, ms", "speedup")
    for shape in BATCH_SHAPES:
        benchmark_speed(*shape)
    print()
    print_row("instances", "σ", "RMSE, independent", "RMSE, heedmap")
    for instance_count, sd in [(40, 0.5), (40, 3.0), (1000, 0.5), (1000, 3.0)]:
        print_row(instance_count, sd, *measure_sampling_error(instance_count, sd))
