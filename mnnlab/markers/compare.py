"""Comparison of differential expression results with a reference, each other and the truth."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from anndata import AnnData

from mnnlab.data.groups import REST_GROUP
from mnnlab.data.matrix_lookup import require_anndata
from mnnlab.datasets.simulate import TRUE_EXPRESSION
from mnnlab.errors import translate_memory_errors

KEY_COLUMNS = ["group", "versus", "gene"]
CONCORDANCE_CLASSES = ["kept", "gained", "lost", "reversed"]
# True natural-log fold changes: above the first a call is correct, above the second it is expected.
_MIN_CORRECT_LOG_FOLD_CHANGE = 0.05
_MIN_EXPECTED_LOG_FOLD_CHANGE = 0.25


def compare_with_reference(tests: pd.DataFrame, reference: pd.DataFrame) -> pd.DataFrame:
    """Add `fate`, each gene's concordance with the within-batch `reference`, to pooled `tests`."""
    columns = ["log_fold_change", "p_adjusted", "significant", "one_batch_log_fold_change"]
    table = tests.merge(
        reference[KEY_COLUMNS + columns], "left", KEY_COLUMNS, suffixes=("", "_reference")
    )
    is_called = table["significant"].astype(bool)
    is_called_in_reference = table["significant_reference"].eq(True)
    is_untestable = table["significant_reference"].isna()
    has_same_sign = table["log_fold_change"] * table["log_fold_change_reference"] > 0
    masks = {
        "untestable": is_untestable,
        "kept": is_called & is_called_in_reference & has_same_sign,
        "gained": is_called & ~is_called_in_reference,
        "lost": ~is_called & is_called_in_reference,
        "reversed": is_called & is_called_in_reference & ~has_same_sign,
    }
    table["fate"] = np.select(list(masks.values()), list(masks), "")
    has_same_sign_in_batch = table["log_fold_change"] * table["one_batch_log_fold_change"] > 0
    table["holds_in_one_batch"] = has_same_sign_in_batch.astype(float).mask(is_untestable)
    return table.drop(columns=["significant_reference", "one_batch_log_fold_change"])


def count_fates(degs: pd.DataFrame | Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Count the genes that are called, kept, gained, lost and reversed after a correction.

    Parameters
    ----------
    degs
        A table from `compare_degs`, or a mapping from method names to such tables.

    Returns
    -------
    pandas.DataFrame
        The counts `called`, `kept`, `gained`, `lost` and `reversed`, with one row per contrast.
        For a mapping there is one row per method, with these further columns.

        - `expression`: whether "corrected" or "uncorrected" values were tested.
        - `own`: the number of calls that no other method makes.
        - `own_holding`: the fraction of those with the same direction in one uncorrected batch.
    """
    if isinstance(degs, pd.DataFrame):
        flags = pd.DataFrame({"called": degs["significant"]})
        for concordance_class in CONCORDANCE_CLASSES:
            flags[concordance_class] = degs["fate"] == concordance_class
        contrasts = degs["group"].astype(str) + " vs " + degs["versus"].astype(str)
        return flags.groupby(contrasts.rename("contrast"), sort=False).sum().astype(int)

    counts = pd.DataFrame({method: count_fates(table).sum() for method, table in degs.items()}).T
    is_corrected = ["corrected" not in table or table["corrected"].all() for table in degs.values()]
    counts.insert(0, "expression", np.where(is_corrected, "corrected", "uncorrected"))
    summary = compare_calls(degs).groupby("made_by")["holds_in_one_batch"].agg(["size", "mean"])
    unique_calls = summary.reindex([f"{method} only" for method in degs])
    return counts.assign(
        own=unique_calls["size"].fillna(0).to_numpy(int), own_holding=unique_calls["mean"].array
    )


def compare_calls(degs: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Tabulate which methods call each gene as differentially expressed.

    Parameters
    ----------
    degs
        A mapping from method names to tables from `compare_degs`.

    Returns
    -------
    pandas.DataFrame
        One row per contrast, gene and direction that any method calls, with these columns.

        - `group`, `versus`, `gene`, and `symbol` if the genes are named by identifiers.
        - `up`: whether the gene is upregulated in `group`.
        - A boolean column for each method: whether it makes the call.
        - `made_by`: "all", "some" or "<method> only".
        - `log_fold_change` (natural log), `holds_in_one_batch`: means over those methods.
    """
    calls = pd.concat(
        {method: table[table["significant"].astype(bool)] for method, table in degs.items()}
    )
    calls = calls.assign(up=calls["log_fold_change"] > 0, method=calls.index.get_level_values(0))
    call_keys = [*KEY_COLUMNS, "up"]
    call_counts = calls.groupby([*call_keys, "method"]).size().unstack()
    is_called = call_counts.reindex(columns=list(degs)).notna()

    n_methods = is_called.sum(axis=1)
    unique_labels = np.array([f"{method} only" for method in degs], object)
    first_method_labels = unique_labels[is_called.to_numpy().argmax(axis=1)]
    made_by = np.select(
        [n_methods == len(degs), n_methods == 1], ["all", first_method_labels], "some"
    )
    means = calls.groupby(call_keys)[["log_fold_change", "holds_in_one_batch"]].mean()
    table = is_called.assign(made_by=made_by).join(means).reset_index().rename_axis(columns=None)
    if "symbol" in calls:
        table.insert(3, "symbol", table["gene"].map(calls.groupby("gene")["symbol"].first()))
    return table


def compute_jaccard_indices(calls: pd.DataFrame) -> pd.DataFrame:
    """Compute the Jaccard index of every two methods in `calls`, a table from `compare_calls`."""
    is_called = calls.loc[:, "up":"made_by"].iloc[:, 1:-1].astype(int)
    intersections = is_called.T @ is_called
    sizes = np.diag(intersections)
    unions = np.add.outer(sizes, sizes) - intersections
    return intersections / np.maximum(unions, 1)


@translate_memory_errors
def deg_accuracy(adata: AnnData, tests: pd.DataFrame, *, group_key: str) -> dict[str, float]:
    """Compute the precision and recall of differential expression calls on simulated data.

    A call is correct if the gene truly differs in the called direction. Recall is measured on the
    tested genes whose true natural-log fold change exceeds 0.25.

    Parameters
    ----------
    adata
        AnnData from `datasets.simulate_counts`, which stores the true expression of each type.
    tests
        A table from `find_markers` or `compare_degs`.
    group_key
        Column of `adata.obs` with the groups that `tests` compares.

    Returns
    -------
    dict
        The keys `precision` and `recall`. Both are NaN if the groups are not the simulated types.
    """
    require_anndata(adata)
    true_expression = adata.varm[TRUE_EXPRESSION]
    group_sizes = adata.obs[group_key].value_counts()
    group_sizes = group_sizes[group_sizes > 0]
    if not group_sizes.index.isin(true_expression.columns).all():
        return {"precision": np.nan, "recall": np.nan}

    n_called = n_correct = n_expected = n_recovered = 0
    tests = tests[tests["gene"] != ""]
    for (group, versus), rows in tests.groupby(["group", "versus"], sort=False):
        versus_sizes = group_sizes.drop(group) if versus == REST_GROUP else group_sizes[[versus]]
        versus_weights = (versus_sizes / versus_sizes.sum()).to_numpy()
        means = true_expression.loc[rows["gene"]]
        group_means = means[group].to_numpy()
        versus_means = means[versus_sizes.index].to_numpy() @ versus_weights

        is_called = rows["significant"].to_numpy(bool)
        called_signs = np.sign(rows["log_fold_change"].to_numpy())
        signed_changes = np.log(group_means / versus_means) * called_signs
        is_correct = is_called & (signed_changes > _MIN_CORRECT_LOG_FOLD_CHANGE)
        true_changes = np.log1p(group_means) - np.log1p(versus_means)
        is_expected = np.abs(true_changes) > _MIN_EXPECTED_LOG_FOLD_CHANGE

        n_called += is_called.sum()
        n_correct += is_correct.sum()
        n_expected += is_expected.sum()
        n_recovered += (is_expected & is_correct).sum()
    return {
        "precision": float(n_correct / n_called) if n_called else np.nan,
        "recall": float(n_recovered / n_expected) if n_expected else np.nan,
    }
