"""MMD-ResNet (Shaham et al. 2017) on the shared PCs: each batch is mapped onto the largest.

The loss is the maximum mean discrepancy (MMD) under three Gaussian kernels, plus an L2 penalty.
"""

from typing import TYPE_CHECKING

from pydantic import Field

from mnnlab import core
from mnnlab.methods.outcome import Outcome
from mnnlab.methods.registry import Options, register_method

if TYPE_CHECKING:
    from torch import Tensor, nn

    from mnnlab.methods.task import Task

_MIN_BATCH_CELLS = 20
_MINIBATCH_SIZE = 1000
_EARLY_STOPPING_EPOCHS = 50
_L2_PENALTY = 0.01
_BANDWIDTH_SAMPLE_SIZE = 1000
_BANDWIDTH_NEIGHBORS = 24


class MmdResnetOptions(Options):
    """The options of `mmd_resnet`."""

    width: int = Field(default=25, ge=1, le=1000)
    """Number of hidden units in each residual block."""
    epochs: int = Field(default=500, ge=1)
    """Maximum number of epochs per batch. Training stops early after 50 without improvement."""
    max_batch_cells: int = Field(default=3000, ge=100)
    """Maximum number of cells sampled from each batch for training. All cells are corrected."""


@register_method(
    "mmd_resnet",
    summary="A residual network that matches each batch's distribution to the largest.",
    citation="Shaham et al. (2017), Bioinformatics 33, 2539–2546.",
    options=MmdResnetOptions,
    takes_embedding=True,
    most_batches=100,
    bytes_per_cell=900,
)
def run_mmd_resnet(task: Task, options: MmdResnetOptions) -> Outcome:
    """Train one network per batch, which maps its `task.points` onto the largest batch."""
    points = task.to_float_tensor(task.points)
    target_rows, *source_batches = core.groups.split_rows_by_group(task.batches)
    corrected = points.clone()
    history = []
    uncorrected_batches = {}
    with core.device.seed_torch(task.rng, task.device):
        target = _sample_points(points[target_rows], options.max_batch_cells)
        tracked_batches = core.progress.track_progress(source_batches, "Mapping batches")
        for batch_code, rows in enumerate(tracked_batches, 1):
            if len(rows) < _MIN_BATCH_CELLS:
                uncorrected_batches[batch_code] = (
                    f"under {_MIN_BATCH_CELLS} cells do not show a distribution"
                )
                continue
            corrected[rows], epoch_records = _map_batch(points[rows], target, options)
            batch_name = task.design.batches.names[batch_code]
            history += [{**record, "batch": batch_name} for record in epoch_records]
    return Outcome(corrected, history=history, untouched=uncorrected_batches)


def compute_mean_kernel(first: Tensor, second: Tensor, bandwidth: float) -> Tensor:
    """Average 3 Σ exp(−d²/s²) over all pairs of rows, for s of 0.5, 1 and 2 times `bandwidth`."""
    squared_norms = first.square().sum(dim=1, keepdim=True) + second.square().sum(dim=1)
    exponent = squared_norms.addmm(first, second.T, alpha=-2) / (-4 * bandwidth**2)
    # Halving s raises a kernel to the fourth power. The clamp avoids slow denormal numbers.
    wide_kernel = exponent.clamp(-5, 0).exp()
    medium_kernel = wide_kernel.square().square()
    return 3 * (wide_kernel.mean() + medium_kernel.mean() + medium_kernel.square().square().mean())


def compute_mmd(source: Tensor, target: Tensor, bandwidth: float) -> Tensor:
    """Compute the maximum mean discrepancy between the rows of `source` and of `target`."""
    source_term = compute_mean_kernel(source, source, bandwidth)
    target_term = compute_mean_kernel(target, target, bandwidth)
    squared_mmd = source_term + target_term - 2 * compute_mean_kernel(source, target, bandwidth)
    return squared_mmd.clamp(min=1e-12).sqrt()


def _map_batch(
    source: Tensor, target: Tensor, options: MmdResnetOptions
) -> tuple[Tensor, list[dict[str, float]]]:
    """Map `source` onto the distribution of `target`. Also return the loss of each epoch."""
    mean = source.mean(dim=0)
    deviation = source.std(dim=0)
    deviation = deviation.where(deviation > 0, 1)
    scaled_source = (source - mean) / deviation
    scaled_target = (target - mean) / deviation
    network = core.networks.build_mmd_network(source.shape[1], options.width).to(source.device)
    sampled_source = _sample_points(scaled_source, options.max_batch_cells)
    history = _train_network(network, sampled_source, scaled_target, options.epochs)
    return core.networks.predict_in_blocks(network, scaled_source) * deviation + mean, history


def _sample_points(points: Tensor, max_size: int) -> Tensor:
    """Draw at most `max_size` rows, in random order, from torch's global generator."""
    import torch

    return points[torch.randperm(len(points))[:max_size].to(points.device)]


def _estimate_bandwidth(target: Tensor) -> float:
    """Return the median distance to the nearest neighbors in a sample of `target`."""
    sampled_target = _sample_points(target, _BANDWIDTH_SAMPLE_SIZE)
    neighbors = core.knn.find_knn_excluding_self(sampled_target, _BANDWIDTH_NEIGHBORS)
    return max(float(neighbors.distances.median()), 1e-6)


def _train_network(
    network: nn.Module, source: Tensor, target: Tensor, max_epochs: int
) -> list[dict[str, float]]:
    """Train `network` on the shuffled `source`, and return each epoch's validation loss."""
    import torch

    bandwidth = _estimate_bandwidth(target)
    validation_source, training_source = source.tensor_split([len(source) // 10])
    validation_target = _sample_points(target, _MINIBATCH_SIZE)
    weights = [layer.weight for layer in network.modules() if isinstance(layer, torch.nn.Linear)]
    optimizer = torch.optim.RMSprop(network.parameters(), lr=1e-3, alpha=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=150, gamma=0.1)

    def run_epoch() -> dict[str, float]:
        network.train()
        n_cells = len(training_source)
        for rows in core.networks.draw_minibatches(n_cells, _MINIBATCH_SIZE, source.device):
            output = network(training_source[rows])
            mmd = compute_mmd(output, _sample_points(target, _MINIBATCH_SIZE), bandwidth)
            penalty = _L2_PENALTY * sum(weight.square().sum() for weight in weights)
            core.networks.step_optimizer(optimizer, mmd + penalty)
        scheduler.step()
        validation_output = core.networks.predict_in_blocks(network, validation_source)
        return {"loss": float(compute_mmd(validation_output, validation_target, bandwidth))}

    early_stopping = core.networks.EarlyStopping(_EARLY_STOPPING_EPOCHS)
    return core.networks.run_training_loop(run_epoch, max_epochs, early_stopping, "MMD-ResNet")
