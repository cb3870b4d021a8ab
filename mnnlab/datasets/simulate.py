"""Simulated data with known cell types, differentially expressed genes and batch effects."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData
from numpy.typing import ArrayLike

from mnnlab.errors import InputError

TRUE_EXPRESSION = "true_expression"
_DISPERSION = 0.15
_N_CELL_STATES = 4
_N_TRAJECTORY_PROGRAMS = 2
_PROGRAM_GENE_FRACTION = 0.3
_CELLS_PER_CHUNK = 4000


class _Cells(NamedTuple):
    obs: pd.DataFrame
    batch_codes: np.ndarray
    type_codes: np.ndarray


class _GenePrograms(NamedTuple):
    """Disjoint sets of upregulated genes: one for each cell type, then those of the trajectory."""

    baseline: np.ndarray  # each gene's relative expression outside its program
    program_codes: np.ndarray  # codes beyond the last program mark genes that are in none
    log_fold_changes: np.ndarray  # programs × genes

    def compute_profiles(self, log_fold_changes: np.ndarray) -> np.ndarray:
        """Compute the expected counts per 10,000 for each row of `log_fold_changes`."""
        in_program = self.program_codes < len(self.log_fold_changes)
        profiles = self.baseline * np.exp(log_fold_changes)
        # With the programs' total fixed, the other genes are unchanged after normalization too.
        program_totals = profiles[:, in_program].sum(axis=1, keepdims=True)
        profiles[:, in_program] *= self.baseline[in_program].sum() / program_totals
        return profiles * 10_000 / self.baseline.sum()


def simulate_counts(
    batch_sizes: Sequence[int] = (700, 500, 400),
    *,
    n_genes: int = 1500,
    n_types: int = 6,
    composition: ArrayLike | None = None,
    batch_effect: float = 0.4,
    trajectory: bool = False,
    depth: float = 2500,
    rng: int = 0,
) -> AnnData:
    """Simulate negative-binomial counts of several cell types in several batches.

    Parameters
    ----------
    batch_sizes
        Number of cells in each batch.
    n_genes
        Number of genes. Cell types differ in 30% of them.
    n_types
        Number of cell types.
    composition
        Relative abundance of each type, of shape `(n_types,)` or `(n_batches, n_types)`. Zero
        omits a type. If `None`, each type is 0.75 times as abundant as the previous one.
    batch_effect
        Standard deviation of each batch's log fold changes of the genes. A type-specific effect
        with a third of that deviation is added, and sequencing depth varies between batches in
        proportion. With 0 there is no batch effect.
    trajectory
        Whether the first type is a continuum along pseudotime.
    depth
        Median total counts per cell.
    rng
        Random seed.

    Returns
    -------
    anndata.AnnData
        Sparse counts in `X`, with these fields:

        - `obs["batch"]`, `obs["cell_type"]`.
        - `var["marker_of"]`: the type that the gene marks, if any.
        - `obs["pseudotime"]`, with `trajectory`: from 0 to 1 in the first type, otherwise NaN.
        - `varm["true_expression"]`, without `trajectory`: each type's expected counts per 10,000
          in the absence of a batch effect.

    Raises
    ------
    InputError
        If `composition` has the wrong shape.

    Examples
    --------
    >>> adata = mnnlab.datasets.simulate_counts((300, 200), n_genes=500)
    >>> adata.shape
    (500, 500)
    """
    generator = np.random.default_rng(rng)
    obs, batch_codes, type_codes = _simulate_cells(batch_sizes, n_types, composition, generator)
    programs = _simulate_gene_programs(n_genes, n_types + _N_TRAJECTORY_PROGRAMS, generator)
    type_effects = programs.log_fold_changes[:n_types]
    trajectory_effects = programs.log_fold_changes[n_types:]
    state_loadings = generator.normal(0, 0.08, (_N_CELL_STATES, n_genes))
    pseudotime = np.where(type_codes == 0, generator.random(len(obs)), np.nan)

    count_chunks = []
    for batch_code in range(len(batch_sizes)):
        shared_effects = generator.normal(0, batch_effect, n_genes)
        batch_effects = shared_effects + generator.normal(0, batch_effect / 3, (n_types, n_genes))
        batch_depth = depth * np.exp(generator.normal(0, batch_effect / 2))
        batch_rows = np.flatnonzero(batch_codes == batch_code)
        for rows in np.array_split(batch_rows, 1 + len(batch_rows) // _CELLS_PER_CHUNK):
            log_fold_changes = type_effects[type_codes[rows]]
            if trajectory:
                log_fold_changes += _compute_activities(pseudotime[rows]) @ trajectory_effects
            state_effects = generator.normal(size=(len(rows), _N_CELL_STATES)) @ state_loadings
            rates = programs.compute_profiles(log_fold_changes)
            rates *= np.exp(batch_effects[type_codes[rows]] + state_effects)
            count_chunks.append(_draw_counts(rates, batch_depth, generator))

    type_names = obs["cell_type"].cat.categories
    marker_codes = np.where(programs.program_codes < n_types, programs.program_codes, -1)
    var = _build_var(n_genes).assign(marker_of=pd.Categorical.from_codes(marker_codes, type_names))
    adata = AnnData(sp.vstack(count_chunks, format="csr"), obs, var)
    if trajectory:
        adata.obs["pseudotime"] = pseudotime
    else:
        true_expression = programs.compute_profiles(type_effects).T
        adata.varm[TRUE_EXPRESSION] = pd.DataFrame(true_expression, adata.var_names, type_names)
    return adata


def simulate_gaussian(
    batch_sizes: Sequence[int] = (1000, 1100),
    *,
    n_genes: int = 2000,
    composition: ArrayLike = ((0.3, 0.5, 0.2), (0.65, 0.3, 0.05)),
    shift: Sequence[float] = (0, 5, 4),
    rng: int = 0,
) -> AnnData:
    """Simulate the iSMNN paper's design: three Gaussian types in 3D, projected to genes.

    The paper's parameter values were not available, so the centroids, the composition and the
    unit noise on every gene follow Haghverdi et al. (2018).

    Parameters
    ----------
    batch_sizes
        Number of cells in each batch.
    n_genes
        Number of genes.
    composition
        Relative abundance of each type, of shape `(3,)` or `(n_batches, 3)`.
    shift
        Offset of each batch from the previous one, within the three biological dimensions.
    rng
        Random seed.

    Returns
    -------
    anndata.AnnData
        Dense continuous values in `X`, not counts, with `obs["batch"]` and `obs["cell_type"]`.

    Raises
    ------
    InputError
        If `composition` has the wrong shape.

    Examples
    --------
    >>> adata = mnnlab.datasets.simulate_gaussian((300, 300), n_genes=100)
    >>> adata.shape
    (600, 100)
    """
    generator = np.random.default_rng(rng)
    obs, batch_codes, type_codes = _simulate_cells(batch_sizes, 3, composition, generator)
    centroids = np.array([[0, 5, 0], [5, 5, 0], [5, 0, 0]])
    batch_offsets = batch_codes[:, None] * np.array(shift)
    points = centroids[type_codes] + batch_offsets + generator.normal(size=(len(obs), 3))
    loadings = generator.normal(size=(3, n_genes))
    values = points @ loadings + generator.normal(size=(len(obs), n_genes))
    return AnnData(values.astype(np.float32), obs, _build_var(n_genes))


def _simulate_cells(
    batch_sizes: Sequence[int],
    n_types: int,
    composition: ArrayLike | None,
    generator: np.random.Generator,
) -> _Cells:
    """Draw the type of each cell from its batch's row of `composition`."""
    n_batches = len(batch_sizes)
    if composition is None:
        composition = 0.75 ** np.arange(n_types)
    abundances = np.asarray(composition, float)
    if abundances.shape not in ((n_types,), (n_batches, n_types)):
        raise InputError(
            f"composition has shape {abundances.shape}. Give {n_types} proportions, or a row of "
            f"{n_types} for each of the {n_batches} batches."
        )
    abundances = np.broadcast_to(abundances, (n_batches, n_types))
    type_codes = np.concatenate(
        [
            generator.choice(n_types, batch_size, p=weights / weights.sum())
            for batch_size, weights in zip(batch_sizes, abundances, strict=True)
        ]
    )
    batch_codes = np.repeat(np.arange(n_batches), batch_sizes)
    columns = {
        "batch": pd.Categorical.from_codes(batch_codes, _make_names("batch ", n_batches)),
        "cell_type": pd.Categorical.from_codes(type_codes, _make_names("type ", n_types)),
    }
    obs = pd.DataFrame(columns, _make_names("cell", len(type_codes)))
    return _Cells(obs, batch_codes, type_codes)


def _simulate_gene_programs(
    n_genes: int, n_programs: int, generator: np.random.Generator
) -> _GenePrograms:
    baseline = generator.lognormal(0, 1.2, n_genes)
    genes_per_program = max(int(_PROGRAM_GENE_FRACTION * n_genes) // n_programs, 1)
    program_codes = generator.permutation(n_genes) // genes_per_program
    membership = program_codes == np.arange(n_programs)[:, None]
    return _GenePrograms(baseline, program_codes, membership * generator.uniform(0.7, 2.2, n_genes))


def _compute_activities(pseudotime: np.ndarray) -> np.ndarray:
    """Compute the activity of a rising and a transient program; 0 where `pseudotime` is NaN."""
    return np.nan_to_num(np.stack([pseudotime, np.sin(np.pi * pseudotime) / 2], axis=1))


def _draw_counts(rates: np.ndarray, depth: float, generator: np.random.Generator) -> sp.csr_matrix:
    """Draw gamma-Poisson counts in proportion to `rates`, with a median total of `depth`."""
    total_counts = depth * generator.lognormal(0, 0.3, (len(rates), 1))
    means = rates * (total_counts / rates.sum(axis=1, keepdims=True))
    counts = generator.poisson(generator.gamma(1 / _DISPERSION, means * _DISPERSION))
    return sp.csr_matrix(counts.astype(np.float32))


def _build_var(n_genes: int) -> pd.DataFrame:
    return pd.DataFrame(index=_make_names("Gene", n_genes))


def _make_names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}{number}" for number in range(1, count + 1)]
