"""Measure the false positive rate and power of the condition tests, by permuting real samples.

    python benchmarks/conditions.py FILE.h5ad... [--shuffles 30] [--first 0]

The files need `batch` for the samples, `condition` and `cell_type`. In a paired study, only the
most frequent condition is sampled. Half of the permutations subsample one condition to 20%.

  error   fraction of groups with any significant gene; for composition, fraction of permutations
  power   fraction of simulated changes detected: 5% of genes halved, or one type reduced to 40%
  equal   power at the threshold that gives each test an error of 5%
"""

import argparse
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData
from scipy import optimize, special, stats

import mnnlab
from mnnlab.markers.enrichment import GeneSets

DESIGN = {"sample_key": "batch", "condition_key": "random_condition", "group_key": "cell_type"}
SAMPLES_PER_CONDITION = (2, 3, 4, 10)


class PValue(NamedTuple):
    """The minimum adjusted p-value under the null, or that of one simulated change."""

    test: str
    is_null: bool
    p: float


def assign_random_conditions(
    adata: AnnData, n_samples: int, is_unequal: bool, rng: np.random.Generator
) -> AnnData:
    """Assign `n_samples` random samples to each of the conditions "a" and "b"."""
    samples = rng.permutation(adata.obs["batch"].unique().astype(str))[: 2 * n_samples]
    sample_conditions = dict(zip(samples, "ab" * n_samples, strict=True))
    conditions = adata.obs["batch"].astype(str).map(sample_conditions)
    sampling_rates = np.where(is_unequal & (conditions == "b"), 0.2, 1)
    is_sampled = conditions.notna() & (rng.random(adata.n_obs) < sampling_rates)
    obs = adata.obs[is_sampled].assign(random_condition=conditions)
    return AnnData(adata.X[is_sampled.to_numpy()], obs, adata.var[[]])


def simulate_downregulation(adata: AnnData, rng: np.random.Generator) -> tuple[AnnData, pd.Index]:
    """Halve the counts of 5% of the genes in one condition. Return the data and those genes."""
    is_changed_gene = rng.random(adata.n_vars) < 0.05
    is_changed_cell = rng.choice(["a", "b"]) == adata.obs["random_condition"].to_numpy()
    counts = sp.coo_array(adata.X)
    sampling_rates = np.where(is_changed_gene[counts.col] & is_changed_cell[counts.row], 0.5, 1)
    values = rng.binomial(counts.data.astype(int), sampling_rates)
    matrix = sp.csr_matrix((values, (counts.row, counts.col)), counts.shape)
    return AnnData(matrix, adata.obs, adata.var), adata.var_names[is_changed_gene]


def run_gene_tests(adata: AnnData, rng: np.random.Generator) -> Iterator[PValue]:
    """Test null and changed data. PyDESeq2 is represented by `p_adjusted`, which equals its own."""
    changed_adata, changed_genes = simulate_downregulation(adata, rng)
    for is_null, dataset in ((True, adata), (False, changed_adata)):
        try:
            results = mnnlab.compare_conditions(dataset, **DESIGN).dropna(subset="p_group")
        except mnnlab.InputError:
            continue
        for _, table in results.groupby("group"):
            combined_p = np.maximum(table["p_adjusted"], table["p_group"]).mask(table["ambient"], 1)
            for test, p_values in {"mnnlab": combined_p, "PyDESeq2": table["p_adjusted"]}.items():
                p_values = p_values.fillna(1)
                if is_null:
                    yield PValue(test, is_null, p_values.min())
                else:
                    for p_value in p_values[table["gene"].isin(changed_genes)]:
                        yield PValue(test, is_null, p_value)


def run_enrichment_tests(
    adata: AnnData, _rng: np.random.Generator, gene_sets: GeneSets
) -> Iterator[PValue]:
    """Test null data. The comparator omits the requirements of evidence from the samples."""
    try:
        genes = mnnlab.compare_conditions(adata, **DESIGN)
    except mnnlab.InputError:
        return
    for _, terms in mnnlab.enrich_ranked(genes, gene_sets=gene_sets).groupby("group"):
        yield PValue("mnnlab", True, terms["p_adjusted"].min())
        score_p = stats.false_discovery_control(2 * stats.norm.sf(terms["score"].abs()))
        yield PValue("score alone", True, score_p.min())


def shrink_variances(variances: np.ndarray, residual_df: int) -> tuple[np.ndarray, float]:
    """Return the empirical Bayes variances of Smyth (2004), and their degrees of freedom."""
    half_df = residual_df / 2
    log_variances = np.log(variances.clip(min=1e-8)) - special.digamma(half_df) + np.log(half_df)
    excess = max(log_variances.var(ddof=1) - special.polygamma(1, half_df), 1e-6)
    half_prior_df = optimize.brentq(lambda df: special.polygamma(1, df) - excess, 1e-4, 1e7)
    prior = np.exp(log_variances.mean() + special.digamma(half_prior_df) - np.log(half_prior_df))
    total_df = 2 * half_prior_df + residual_df
    return (2 * half_prior_df * prior + residual_df * variances) / total_df, total_df


def run_propeller(obs: pd.DataFrame) -> pd.Series:
    """Return adjusted p-values of moderated t-tests on logit proportions (Phipson et al. 2022)."""
    samples = obs["batch"].astype(str)
    counts = pd.crosstab(samples, obs["cell_type"].astype(str)) + 0.5
    logits = special.logit(counts.div(counts.sum(axis=1), axis=0))
    by_condition = logits.groupby(obs.groupby(samples)["random_condition"].first())
    residual_df = len(counts) - 2
    variances, total_df = shrink_variances(by_condition.var().mean().to_numpy(), residual_df)
    t_values = by_condition.mean().diff().iloc[1] / np.sqrt(variances * 4 / len(counts))
    p_values = 2 * stats.t.sf(t_values.abs(), min(total_df, residual_df * len(t_values)))
    return pd.Series(stats.false_discovery_control(p_values), t_values.index)


def run_composition_tests(adata: AnnData, rng: np.random.Generator) -> Iterator[PValue]:
    """Test null data, and data with one type reduced to 40% in one condition."""
    obs = adata.obs
    changed_type = rng.choice(obs["cell_type"].unique().astype(str))
    changed_condition = rng.choice(["a", "b"])
    is_changed = (obs["cell_type"] == changed_type) & (obs["random_condition"] == changed_condition)
    changed_obs = obs[~is_changed | (rng.random(len(obs)) < 0.4)]
    for is_null, cells in ((True, obs), (False, changed_obs)):
        results = mnnlab.compare_composition(AnnData(obs=cells), **DESIGN).set_index("group")
        p_by_test = {"mnnlab": results["p_adjusted"], "propeller": run_propeller(cells)}
        for test, p_values in p_by_test.items():
            p_value = p_values.min() if is_null else p_values.get(changed_type, 1)
            yield PValue(test, is_null, p_value)


def run_permutations(
    adata: AnnData, analysis: str, n_samples: int, args: argparse.Namespace
) -> Iterator[tuple[int, PValue]]:
    """Yield p-values of the `analysis`, each with 1 if cell numbers were unequal and 0 if not."""
    run_tests = {
        "genes": run_gene_tests,
        "composition": run_composition_tests,
        "enrichment": partial(run_enrichment_tests, gene_sets=args.gene_sets),
    }[analysis]
    n_shuffles = args.shuffles
    if analysis == "composition":
        adata = adata[:, :0].copy()
        n_shuffles *= 10
    for seed in range(args.first, args.first + n_shuffles):
        rng = np.random.default_rng([n_samples, seed])
        permuted = assign_random_conditions(adata, n_samples, bool(seed % 2), rng)
        for p_value in run_tests(permuted, rng):
            yield seed % 2, p_value


def load_unpaired_samples(path: Path) -> AnnData:
    adata = mnnlab.read(path)
    if "donor" in adata.obs and adata.obs["donor"].nunique() < adata.obs["batch"].nunique():
        return adata[adata.obs["condition"] == adata.obs["condition"].mode()[0]].copy()
    return adata


def summarize_p_values(table: pd.DataFrame) -> pd.Series:
    null_p = table["p"][table["is_null"]]
    changed_p = table["p"][~table["is_null"]]
    return pd.Series(
        {
            "error": (null_p < 0.05).mean(),
            "power": (changed_p < 0.05).mean(),
            "equal": (changed_p < null_p.quantile(0.05)).mean(),
            "nulls": len(null_p),
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--tests", default="genes,composition")
    parser.add_argument(
        "--shuffles", type=int, default=30, help="Ten times as many for composition."
    )
    parser.add_argument("--first", type=int, default=0, help="The first seed.")
    parser.add_argument(
        "--gene-sets", type=mnnlab.read_gene_sets, help="A GMT file, for --tests enrichment."
    )
    args = parser.parse_args()
    if "enrichment" in args.tests and not args.gene_sets:
        parser.error("--tests enrichment needs --gene-sets.")
    warnings.simplefilter("ignore")
    rows = []
    for path in args.files:
        adata = load_unpaired_samples(path)
        for n_samples in SAMPLES_PER_CONDITION:
            if 2 * n_samples > adata.obs["batch"].nunique():
                break
            for analysis in args.tests.split(","):
                results = run_permutations(adata, analysis, n_samples, args)
                for is_unequal, p_value in results:
                    rows.append((analysis, path.stem, n_samples, is_unequal, *p_value))
    table = pd.DataFrame(rows, columns=["kind", "set", "size", "unequal", *PValue._fields])
    for factor in ("size", "unequal"):
        summary = table.groupby(["kind", "set", factor, "test"]).apply(summarize_p_values)
        print(summary.round(3).to_string())


if __name__ == "__main__":
    main()
