"""Scanorama (Hie et al. 2019), through the scanorama package.

Its steps are called individually, because its wrappers sort the genes, regroup the cells, and do
not report which batches could not be aligned.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field

from mnnlab.methods.outcome import Outcome
from mnnlab.methods.registry import Options, register_method

if TYPE_CHECKING:
    from mnnlab.methods.task import Task

_CELLS_PER_CHUNK = 5000


class ScanoramaOptions(Options):
    """The options of `scanorama`."""

    n_pcs: int = Field(default=100, ge=2, le=200)
    """Number of components of Scanorama's own PCA, and therefore of the embedding."""
    k: int = Field(default=20, ge=1, le=200)
    """Number of nearest neighbors searched in the other batches to match cells."""
    sigma: float = Field(default=15.0, gt=0)
    """Smoothing parameter of the Gaussian kernel on the correction vectors."""
    alpha: float = Field(default=0.1, ge=0, le=1)
    """Minimum fraction of matched cells for two batches to be aligned."""


def correct_expression(
    task: Task, fitted: dict[str, Any], genes: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Run Scanorama again to correct `rows` × `genes`, since it has no model to store."""
    corrected = _assemble_panorama(task, task.options, correct_genes=True).fitted["genes"]
    return corrected[np.ix_(rows, task.preprocessor.get_gene_indices(genes))]


@register_method(
    "scanorama",
    summary="Panorama stitching of matched cells (the scanorama package).",
    citation="Hie, Bryson and Berger (2019), Nature Biotechnology 37, 685–691.",
    options=ScanoramaOptions,
    package="scanorama",
    most_cells=500_000,
    most_batches=200,
    bytes_per_cell=70_000,
    correct=correct_expression,
    corrects_any_gene=False,
    correction_needs="every cell",
)
def run_scanorama(task: Task, options: ScanoramaOptions) -> Outcome:
    """Compute Scanorama's embedding, without correcting the expression."""
    return _assemble_panorama(task, options, correct_genes=False)


def _assemble_panorama(task: Task, options: ScanoramaOptions, correct_genes: bool) -> Outcome:
    """Align the batches. With `correct_genes`, put the corrected expression in `fitted`."""
    import scanorama
    import scipy.sparse as sp

    batches = task.design.batches
    rows_by_batch = [np.flatnonzero(batches.codes == code) for code in range(len(batches))]
    original_order = np.argsort(np.concatenate(rows_by_batch))
    genes = task.preprocessor.genes
    log_expression = sp.csr_matrix(task.preprocessor.expression.read_sparse(genes))
    # `process_data` scales these to unit length in place, and `assemble` corrects them in place.
    batch_matrices = [log_expression[rows] for rows in rows_by_batch]
    n_dimensions = min(options.n_pcs, min(log_expression.shape) - 1)
    with _seed_global_generators(int(np.random.default_rng(task.seed).integers(2**31))):
        batch_pcs, _ = scanorama.process_data(batch_matrices, genes, dimred=n_dimensions)

    k = min(options.k, len(rows_by_batch[-1]))  # k cannot exceed the smallest batch, the last
    alignments, matches = scanorama.find_alignments(
        batch_pcs, knn=k, alpha=options.alpha, verbose=0
    )
    batch_embeddings = scanorama.assemble(
        list(batch_pcs),
        verbose=0,
        sigma=options.sigma,
        batch_size=_CELLS_PER_CHUNK,
        alignments=alignments,
        matches=matches,
        expr_datasets=batch_matrices if correct_genes else None,
    )
    pairs = [
        (rows_by_batch[first_batch][first_index], rows_by_batch[second_batch][second_index])
        for first_batch, second_batch in alignments
        for first_index, second_index in sorted(matches[first_batch, second_batch])
    ]
    embedding = np.vstack(batch_embeddings)[original_order]
    outcome = Outcome(embedding, [np.array(pairs, int).reshape(-1, 2)])
    if k < options.k:
        outcome.notes.append(f"k was lowered to {k}, the size of the smallest batch.")
    if correct_genes:
        median_norm = np.median(sp.linalg.norm(log_expression, axis=1))
        corrected = np.vstack([matrix.toarray() for matrix in batch_matrices])[original_order]
        outcome.fitted["genes"] = corrected * median_norm
    return outcome


@contextmanager
def _seed_global_generators(seed: int) -> Iterator[None]:
    """Seed the global generators, which Scanorama draws from, and restore their states on exit."""
    numpy_state = np.random.get_state()  # noqa: NPY002
    python_state = random.getstate()
    np.random.seed(seed)  # noqa: NPY002
    random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(numpy_state)  # noqa: NPY002
        random.setstate(python_state)
