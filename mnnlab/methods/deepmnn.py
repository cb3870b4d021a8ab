"""deepMNN (Zou et al. 2021): a residual network on genes, trained to align mutual neighbors.

With x the scaled expression, y the network's output and P the PCA loadings, it minimizes
Σ d(yᵢP, yⱼP) over pairs (i, j), plus α Σ d(y, x) over the cells of those pairs.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from mnnlab import core
from mnnlab.methods.outcome import Outcome
from mnnlab.methods.registry import Options, register_method

if TYPE_CHECKING:
    from torch import Tensor, nn

    from mnnlab.core.knn import KnnSearch
    from mnnlab.methods.task import Task

_NARROW_WIDTH = 128
_MIN_CELLS_PER_BATCH = 50
_PAIRS_PER_STEP = 1024
_MAX_STEPS_PER_EPOCH = 8
_EARLY_STOPPING_EPOCHS = 10
_MINIBATCH_SIZE_MULTIPLE = 32
_PCA_CHUNK_SIZE = 2048


class DeepMnnOptions(Options):
    """The options of `deepmnn`."""

    k: int = Field(default=20, ge=1, le=200)
    """Number of nearest neighbors searched in the other batches to find mutual pairs."""
    search: Literal["sides", "pooled"] = "sides"
    """Search earlier and later batches separately (released code), or together (paper)."""
    index: Literal["annoy", "exact"] = "annoy"
    """Neighbor search: approximate with Annoy, as in the paper, or exact, which is faster."""
    alpha: float = Field(default=0.001, ge=0)
    """Weight of the regularization loss, which keeps the output close to the input."""
    loss: Literal["released", "paper"] = "released"
    """Distance in the loss: mean absolute difference (released code) or Euclidean (paper)."""
    network: Literal["narrow", "paper"] = "narrow"
    """Width of the hidden layers: 128 units, or twice the number of genes as in the paper."""
    epochs: int = Field(default=200, ge=1)
    """Maximum number of epochs. Training stops early after 10 without improvement."""
    learning_rate: float = Field(default=0.1, gt=0)
    """Initial learning rate of Adam, multiplied by 0.8 every 20 epochs."""
    max_cells: int = Field(default=50_000, ge=100)
    """Maximum number of cells sampled for pairing and training. All cells are corrected."""


class _Minibatch(NamedTuple):
    """The cells of one step's pairs, each of which passes through the network once."""

    rows: Tensor
    pair_indices: Tensor  # pairs × 2 indices into `rows`
    pair_counts: Tensor  # the number of pairs that each of `rows` is in


def _estimate_network_bytes(
    options: DeepMnnOptions, n_cells: int, n_genes: int, n_batches: int
) -> float:
    return 128 * n_genes**2 + 200_000 * n_genes if options.network == "paper" else 0


def correct_expression(
    task: Task, fitted: dict[str, Any], genes: np.ndarray, rows: np.ndarray
) -> Tensor:
    """Apply the stored network to `rows`, and return the log expression of `genes`."""
    with core.device.seed_torch(task.rng, task.device):
        network = _build_network(task)
    network.load_state_dict(fitted["network"])
    scaling = task.preprocessor.scaling
    gene_indices = task.to_index_tensor(task.preprocessor.get_gene_indices(genes))

    def correct_chunk(log_expression: Tensor) -> Tensor:
        output = core.networks.predict_in_blocks(network, scaling.scale_dense_(log_expression))
        return scaling.invert_scaling_(output)[:, gene_indices]

    return task.mapped(correct_chunk, rows)


@register_method(
    "deepmnn",
    summary="A residual network on genes that draws mutual neighbours together.",
    citation="Zou et al. (2021), Frontiers in Genetics 12, 708981.",
    options=DeepMnnOptions,
    most_cells=5_000_000,
    bytes_per_cell=1200,
    more_bytes=_estimate_network_bytes,
    correct=correct_expression,
    corrects_any_gene=False,
    correction_needs="variable genes",
)
def run_deepmnn(task: Task, options: DeepMnnOptions) -> Outcome:
    """Train the network on a sample of cells, and embed all cells by a PCA of its output."""
    preprocessor = task.preprocessor
    training_rows = core.sampling.sample_stratified(
        task.design.batches.codes, options.max_cells, _MIN_CELLS_PER_BATCH, task.rng
    )
    pairs = _find_training_pairs(task, options, training_rows)
    scaling = preprocessor.scaling
    scaled_expression = scaling.scale_dense_(preprocessor.read_log_expression(training_rows))
    loadings = task.to_float_tensor(preprocessor.pca_model.loadings)
    with core.device.seed_torch(task.rng, task.device):
        network = _build_network(task)
        history = _train_network(network, scaled_expression, pairs, loadings, options)

    output_chunks = (
        core.networks.predict_in_blocks(network, chunk)
        for chunk in scaled_expression.split(_PCA_CHUNK_SIZE)
    )
    center, axes = core.pca.fit_principal_axes(output_chunks, options.n_pcs)

    def embed_chunk(log_expression: Tensor) -> Tensor:
        output = core.networks.predict_in_blocks(network, scaling.scale_dense_(log_expression))
        return (output - center) @ axes

    return Outcome(
        task.mapped(embed_chunk),
        [task.to_index_tensor(training_rows)[pairs]],
        history=history,
        fitted={"network": network.state_dict()},
    )


def _build_network(task: Task) -> nn.Module:
    n_genes = len(task.preprocessor.genes)
    width = 2 * n_genes if task.options.network == "paper" else _NARROW_WIDTH
    return core.networks.build_deepmnn_network(n_genes, width).to(task.device)


def _find_training_pairs(task: Task, options: DeepMnnOptions, rows: np.ndarray) -> Tensor:
    """Find mutual neighbors in the PCs of `rows`, as indices into `rows`."""
    points = task.to_float_tensor(task.preprocessor.pcs[rows])
    if options.loss == "released":  # the released code pairs by cosine distance
        points = points / points.norm(dim=1, keepdim=True).clamp(min=1e-12)
    find_knn = core.knn.find_knn if options.index == "exact" else core.annoy_search.find_knn_annoy
    batch_codes = task.batches[task.to_index_tensor(rows)]
    is_pooled = options.search == "pooled"
    return find_cross_batch_pairs(points, batch_codes, options.k, is_pooled, find_knn)


def find_cross_batch_pairs(
    points: Tensor, batch_codes: Tensor, k: int, is_pooled: bool, find_knn: KnnSearch
) -> Tensor:
    """Find mutual nearest neighbors, each as (row in an earlier batch, row in a later batch).

    If `is_pooled`, a cell has `k` neighbors among all other batches. Otherwise it has `k` among
    the earlier batches and `k` among the later ones.
    """
    import torch

    all_rows = torch.arange(len(points), device=points.device)

    def search_batches(is_searched: Callable[[Tensor, int], Tensor]) -> Tensor:
        neighbor_rows = all_rows[:, None].repeat(1, k)  # a cell with no candidates lists itself
        for batch_code, rows in enumerate(core.groups.split_rows_by_group(batch_codes)):
            candidate_rows = all_rows[is_searched(batch_codes, batch_code)]
            if len(candidate_rows):
                indices = find_knn(points[rows], points[candidate_rows], k).indices
                neighbor_rows[rows, : indices.shape[1]] = candidate_rows[indices]
        return neighbor_rows

    if is_pooled:
        forward_neighbors = backward_neighbors = search_batches(torch.ne)
    else:
        forward_neighbors = search_batches(torch.gt)
        backward_neighbors = search_batches(torch.lt)
    pairs = core.pairs.find_mutual_pairs(forward_neighbors, backward_neighbors)
    return pairs[batch_codes[pairs[:, 0]] < batch_codes[pairs[:, 1]]]


def compute_losses(
    pair_differences: Tensor, updates: Tensor, pair_counts: Tensor, loss_name: str
) -> tuple[Tensor, Tensor]:
    """Compute the batch loss and the regularization loss.

    `pair_differences` is pairs × PCs. `updates` is the network's output minus its input, of shape
    cells × genes, and each of its rows is weighted by `pair_counts`.
    """
    if loss_name == "paper":
        return pair_differences.norm(dim=1).sum(), updates.float().norm(dim=1) @ pair_counts
    return pair_differences.abs().mean(dim=1).sum(), updates.abs().mean(dim=1).float() @ pair_counts


def _train_network(
    network: nn.Module,
    scaled_expression: Tensor,
    pairs: Tensor,
    loadings: Tensor,
    options: DeepMnnOptions,
) -> list[dict[str, float]]:
    """Train `network` in place, and return the losses of each epoch."""
    import torch

    device = scaled_expression.device
    is_released_loss = options.loss == "released"
    optimizer = torch.optim.Adam(
        network.parameters(),
        options.learning_rate,
        weight_decay=1e-4 if is_released_loss else 0,
        fused=True,
    )
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=20, gamma=0.8)
    pcs = scaled_expression @ loadings
    autocast = core.device.use_mixed_precision(device)
    with autocast:
        autocast_dtype = (scaled_expression[:1] @ loadings).dtype

    def run_step(minibatch: _Minibatch) -> Tensor:
        with autocast:
            inputs = scaled_expression.index_select(0, minibatch.rows).to(autocast_dtype)
            updates = core.networks.compute_residual_update(network, inputs)
            pc_updates = updates @ loadings
        corrected_pcs = pcs[minibatch.rows] + pc_updates
        # Of the indexing operations, only `embedding` has a deterministic gradient on every device.
        pair_pcs = torch.nn.functional.embedding(minibatch.pair_indices, corrected_pcs)
        batch_loss, regularization = compute_losses(
            pair_pcs[:, 0] - pair_pcs[:, 1], updates, minibatch.pair_counts, options.loss
        )
        core.networks.step_optimizer(optimizer, batch_loss + options.alpha * regularization)
        return torch.stack([batch_loss, regularization]).detach()

    def run_epoch() -> dict[str, float]:
        step_indices = core.networks.draw_minibatches(len(pairs), _PAIRS_PER_STEP, device)
        step_losses = [
            run_step(_build_minibatch(pairs[indices]))
            for indices in step_indices[:_MAX_STEPS_PER_EPOCH]
        ]
        scheduler.step()
        batch_loss, regularization = torch.stack(step_losses).mean(dim=0).tolist()
        return {
            "loss": batch_loss + options.alpha * regularization,
            "batch loss": batch_loss,
            "regulariser": regularization,
        }

    early_stopping = core.networks.EarlyStopping(
        _EARLY_STOPPING_EPOCHS, min_delta=0.01 if is_released_loss else 0
    )
    return core.networks.run_training_loop(run_epoch, options.epochs, early_stopping, "deepMNN")


def _build_minibatch(pairs: Tensor) -> _Minibatch:
    import torch

    rows, pair_indices = pairs.unique(return_inverse=True)
    # Matrix products are compiled for each shape, so repeated rows pad to a few distinct sizes.
    n_padding_rows = -len(rows) % _MINIBATCH_SIZE_MULTIPLE
    rows = rows.repeat(2)[: len(rows) + n_padding_rows]
    pair_counts = torch.bincount(pair_indices.flatten(), minlength=len(rows)).float()
    return _Minibatch(rows, pair_indices, pair_counts)
