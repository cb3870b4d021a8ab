"""scGen's batch removal (Lotfollahi et al. 2019).

A variational autoencoder is trained without labels. In its latent space, each type's cells are
then shifted to that type's mean in the batch that has most of them, and decoded.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field

from mnnlab import core
from mnnlab.methods.outcome import Outcome
from mnnlab.methods.registry import Options, register_method

if TYPE_CHECKING:
    from torch import Tensor, nn

    from mnnlab.methods.task import Task

_KL_WEIGHT = 0.00005
_EARLY_STOPPING_EPOCHS = 25
_MIN_CELLS_PER_BATCH = 50
_DECODING_CHUNK_SIZE = 4096


class ScgenOptions(Options):
    """The options of `scgen`."""

    epochs: int = Field(default=100, ge=1)
    """Maximum number of epochs. Training stops early after 25 without improvement."""
    width: int = Field(default=800, ge=2, le=4000)
    """Number of units in each hidden layer."""
    n_latent: int = Field(default=100, ge=2, le=500)
    """Number of dimensions of the latent space."""
    minibatch: int = Field(default=256, ge=2)
    """Number of cells in each training step."""
    max_cells: int = Field(default=10_000, ge=100)
    """Maximum number of cells sampled for training. All cells are corrected."""


def correct_expression(
    task: Task, fitted: dict[str, Any], genes: np.ndarray, rows: np.ndarray
) -> Tensor:
    """Decode `genes` from `fitted["latent"]`, which is already restricted to `rows`."""
    import torch

    with core.device.seed_torch(task.rng, task.device):
        decoder = _build_decoder(task)
    decoder.load_state_dict(fitted["decoder"])
    gene_indices = task.to_index_tensor(task.preprocessor.get_gene_indices(genes))
    decoded_chunks = [
        core.networks.predict_in_blocks(decoder, chunk)[:, gene_indices]
        for chunk in fitted["latent"].split(_DECODING_CHUNK_SIZE)
    ]
    return torch.cat(decoded_chunks)


@register_method(
    "scgen",
    summary="An autoencoder whose latent space is shifted for each type and batch.",
    citation="Lotfollahi, Wolf and Theis (2019), Nature Methods 16, 715–721.",
    options=ScgenOptions,
    supervised=True,
    needs_shared_label=True,
    most_cells=5_000_000,
    bytes_per_cell=2500,
    correct=correct_expression,
    corrects_any_gene=False,
    correction_needs="variable genes",
)
def run_scgen(task: Task, options: ScgenOptions) -> Outcome:
    """Train the autoencoder, shift its latent vectors, and embed the decoded expression."""
    training_rows = core.sampling.sample_stratified(
        task.design.batches.codes, options.max_cells, _MIN_CELLS_PER_BATCH, task.rng
    )
    training_expression = task.preprocessor.read_log_expression(training_rows)
    with core.device.seed_torch(task.rng, task.device):
        encoder = _build_encoder(task)
        decoder = _build_decoder(task)
        history = _train_autoencoder(encoder, decoder, training_expression, options)

    def encode_chunk(log_expression: Tensor) -> Tensor:
        return core.networks.predict_in_blocks(encoder, log_expression)[:, : options.n_latent]

    latent = task.mapped(encode_chunk)
    type_codes = _fill_missing_labels(task.to_float_tensor(task.points), task.batches, task.types)
    shifted_latent, has_shared_type = shift_to_reference_batches(latent, task.batches, type_codes)
    embedding = shifted_latent.clone()
    for chunk in embedding.split(_DECODING_CHUNK_SIZE):
        chunk[:] = encode_chunk(core.networks.predict_in_blocks(decoder, chunk))

    corrected_batches = set(task.batches[has_shared_type].unique().tolist())
    uncorrected_batches = set(range(len(task.design.batches))) - corrected_batches
    n_filled_labels = int((type_codes != task.types).sum())
    note = f"{n_filled_labels:,} unlabelled cells moved with their nearest labelled cell."
    return Outcome(
        embedding,
        history=history,
        fitted={"decoder": decoder.state_dict()},
        by_cell={"latent": shifted_latent},
        untouched=dict.fromkeys(
            uncorrected_batches, "it shares no labelled type with another batch"
        ),
        notes=[note] if n_filled_labels else [],
    )


def _build_encoder(task: Task) -> nn.Module:
    """Build the encoder, whose output is the latent mean followed by the log variance."""
    n_genes = len(task.preprocessor.genes)
    encoder = core.networks.build_perceptron(n_genes, task.options.width, 2 * task.options.n_latent)
    return encoder.to(task.device)


def _build_decoder(task: Task) -> nn.Module:
    n_genes = len(task.preprocessor.genes)
    decoder = core.networks.build_perceptron(task.options.n_latent, task.options.width, n_genes)
    return decoder.to(task.device)


def shift_to_reference_batches(
    latent: Tensor, batch_codes: Tensor, type_codes: Tensor
) -> tuple[Tensor, Tensor]:
    """Shift each type's mean in every batch to its mean in the batch with most of its cells.

    Return the shifted copy of `latent`, and a mask of the cells whose type is in several batches.
    """
    import torch

    shifted_latent = latent.clone()
    has_shared_type = torch.zeros_like(batch_codes, dtype=torch.bool)
    for type_code in type_codes[type_codes >= 0].unique():
        rows = (type_codes == type_code).nonzero()[:, 0]
        row_batches = batch_codes[rows]
        batch_sizes = row_batches.bincount()
        batch_means = core.groups.average_by_group(latent[rows], row_batches, len(batch_sizes))
        shifted_latent[rows] += batch_means[batch_sizes.argmax()] - batch_means[row_batches]
        has_shared_type[rows] = batch_sizes.count_nonzero() > 1
    return shifted_latent, has_shared_type


def _fill_missing_labels(points: Tensor, batch_codes: Tensor, type_codes: Tensor) -> Tensor:
    """Give each unlabelled cell the type of the nearest labelled cell in its batch.

    An unlabelled cell would not be shifted, and would therefore separate from its type.
    """
    filled_codes = type_codes.clone()
    for batch_code in batch_codes[type_codes < 0].unique():
        in_batch = batch_codes == batch_code
        is_labeled = in_batch & (type_codes >= 0)
        is_unlabeled = in_batch & (type_codes < 0)
        if is_labeled.any():
            nearest = core.knn.find_knn(points[is_unlabeled], points[is_labeled], 1)
            filled_codes[is_unlabeled] = type_codes[is_labeled][nearest.indices[:, 0]]
    return filled_codes


def _train_autoencoder(
    encoder: nn.Module, decoder: nn.Module, log_expression: Tensor, options: ScgenOptions
) -> list[dict[str, float]]:
    """Train both networks in place, and return each epoch's validation loss."""
    import torch

    device = log_expression.device
    n_cells = len(log_expression)
    autoencoder = torch.nn.ModuleList([encoder, decoder])
    optimizer = torch.optim.Adam(
        autoencoder.parameters(), 1e-3, eps=0.01, weight_decay=1e-6, fused=True
    )
    shuffled_cells = log_expression[torch.randperm(n_cells).to(device)]
    validation_cells, training_cells = shuffled_cells.tensor_split([max(1, n_cells // 10)])

    def compute_loss(inputs: Tensor) -> Tensor:
        with core.device.use_mixed_precision(device):
            mean, log_variance = encoder(inputs).float().chunk(2, dim=1)
            variance = log_variance.clamp(max=20).exp() + 1e-4
            decoded = decoder(mean + variance.sqrt() * torch.randn_like(mean))
        kl_divergence = (mean.square() + variance - 1 - variance.log()).sum(dim=1) / 2
        squared_error = (decoded.float() - inputs).square().sum(dim=1)
        return (squared_error + _KL_WEIGHT * kl_divergence).mean() / 2

    def run_epoch() -> dict[str, float]:
        autoencoder.train()
        for rows in core.networks.draw_minibatches(len(training_cells), options.minibatch, device):
            core.networks.step_optimizer(optimizer, compute_loss(training_cells[rows]))
        autoencoder.eval()
        with torch.no_grad():
            return {"loss": float(compute_loss(validation_cells))}

    early_stopping = core.networks.EarlyStopping(_EARLY_STOPPING_EPOCHS)
    return core.networks.run_training_loop(run_epoch, options.epochs, early_stopping, "scGen")
