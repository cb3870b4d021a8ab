"""Simulated donors, each sampled under two conditions."""

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from mnnlab.datasets.simulate import simulate_counts

_N_RESPONDING_GENES = 20


def simulate_conditions(
    n_donors: int = 4, n_cells: int = 200, *, n_genes: int = 300, effect: float = 4, rng: int = 0
) -> AnnData:
    """Simulate counts for a paired design, with a control and a treated sample per donor.

    There are four cell types. Treatment changes the abundance of the last, and the expression of
    20 genes in the first.

    Parameters
    ----------
    n_donors
        Number of donors.
    n_cells
        Number of cells in each sample.
    n_genes
        Number of genes.
    effect
        Fold change, at least 1, of the last type's abundance relative to the other types and of
        the responding genes' expression. With 1, treatment has no effect.
    rng
        Random seed.

    Returns
    -------
    anndata.AnnData
        Sparse counts in `X`, with these fields:

        - `obs["sample"]`, `obs["donor"]`, `obs["cell_type"]`.
        - `obs["condition"]`: `"control"` or `"treated"`.
        - `var["responds"]`: whether treatment upregulates the gene in the first type.
        - `var["marker_of"]`: the type that the gene marks, if any.

    Examples
    --------
    >>> adata = mnnlab.datasets.simulate_conditions(n_donors=3, n_cells=100)
    >>> adata.shape
    (600, 300)
    """
    control_composition = (3, 3, 2, 1)
    treated_composition = (3, 3, 2, effect)
    adata = simulate_counts(
        (n_cells,) * 2 * n_donors,
        n_genes=n_genes,
        n_types=4,
        composition=(control_composition, treated_composition) * n_donors,
        batch_effect=0.15,
        rng=rng,
    )
    obs = adata.obs
    donor_codes, condition_codes = np.divmod(obs.pop("batch").cat.codes.to_numpy(), 2)
    obs["donor"] = pd.Categorical([f"donor {code + 1}" for code in donor_codes])
    obs["condition"] = pd.Categorical.from_codes(condition_codes, ["control", "treated"])
    obs["sample"] = obs["donor"].str.cat(obs["condition"], " ").astype("category")

    generator = np.random.default_rng(rng)
    counts = adata.X.toarray()
    responding_rows = np.flatnonzero((condition_codes == 1) & (obs["cell_type"].cat.codes == 0))
    mean_counts = counts[responding_rows].mean(axis=0)
    # Genes between the 50th and the 90th percentile of expression may respond.
    candidate_genes = np.argsort(mean_counts)[n_genes // 2 : -n_genes // 10]
    responding_genes = generator.permutation(candidate_genes)[:_N_RESPONDING_GENES]
    counts[np.ix_(responding_rows, responding_genes)] += generator.poisson(
        (effect - 1) * mean_counts[responding_genes], (len(responding_rows), len(responding_genes))
    )
    var = pd.DataFrame({"responds": np.isin(np.arange(n_genes), responding_genes)}, adata.var_names)
    var["marker_of"] = adata.var["marker_of"]
    return AnnData(sp.csr_matrix(counts), obs, var)
