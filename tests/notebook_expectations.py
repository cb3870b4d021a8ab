"""Assertions that nbval runs after notebook cells, on each notebook's simulated data.

The notebooks contain no assertions, since users run them on their own files. `EXPECTED` maps each
notebook to `{snippet: condition}`, where the snippet must occur in exactly one code cell.
"""

from functools import cache
from pathlib import Path

import nbformat
import pytest

NOTEBOOK_DIRECTORY = Path(__file__).parents[1] / "notebooks"

_DEEPMNN_MIXES_BATCHES = (
    'table.loc["X_deepmnn", "batch_entropy"] > table.loc["X_uncorrected", "batch_entropy"]'
)
_MOST_DEGS_IN_TYPE_1 = 'de_results["group"][de_results["significant"]].mode()[0] == "type 1"'

EXPECTED = {
    "1_quick_start": {
        'method="uncorrected"': 'len(adata.obsm["X_mnnet"]) == adata.n_obs',
        "mnnlab.check(": (
            'mnnlab.score(adata, batch_key="sample", label_key="cell_type")'
            '["scib_total"].diff().max() > 0.1'
        ),
        "mnnlab.annotate(": (
            'adata.obs.groupby("leiden")["donor"].nunique().min() == 3 and '
            '(adata.obs["annotation"].astype(str) == adata.obs["cell_type"]).mean() > 0.9'
        ),
        "compare_conditions": _MOST_DEGS_IN_TYPE_1,
        "mnnlab.report(": (
            'mnnlab.read(next(index_path.parent.glob("simulated/*/integrated.h5ad")))'
            '.obs["mnnlab_cluster"].tolist() == adata.obs["leiden"].tolist()'
        ),
    },
    "2_explorer": {"run.click()": '"mnnet" in explorer.results, explorer.worker.message.value'},
    "3_deepmnn_scenarios": {
        "compare_methods(identical)": _DEEPMNN_MIXES_BATCHES,
        "compare_methods(non_identical)": (
            'table.loc["X_mnnet", "type_entropy"] < table.loc["X_seurat", "type_entropy"]'
        ),
        "compare_methods(adata)": (
            "batches.iloc[results[1].pairs.ravel()].nunique() == batches.nunique()"
        ),
        "compare_methods(large": _DEEPMNN_MIXES_BATCHES,
        "for alpha in": 'table.loc[100, "regulariser"] < table.loc[0.001, "regulariser"]',
    },
    "4_ismnn_experiments": {
        "sns.boxplot": (
            'f_values["ismnn"].median() < f_values[["seurat", "mnncorrect"]].median().min()'
        ),
        "medians.round": '(medians.loc["ismnn"] < medians.loc["uncorrected"]).all()',
        'stopping="fixed"': 'ismnn.history["F"].idxmin() == ismnn.history["kept"].idxmax()',
        "mismatch_fractions.round": (
            'mismatch_fractions["ismnn"] == 0 < mismatch_fractions["seurat"]'
        ),
        '"all labels"': '(table["ismnn"] < table["uncorrected"]).all()',
    },
    "5_degs_and_go": {
        "upregulated.head": (
            'adata.var_names[adata.var["marker_of"] == group]'
            '.isin(upregulated["gene"]).mean() > 0.9'
        ),
        "count_fates": '(concordance["kept"] > concordance["lost"]).all()',
        "mnnlab.enrich(": 'terms["term"][0] == f"markers of {group}"',
    },
    "6_conditions_and_new_samples": {"compare_conditions": _MOST_DEGS_IN_TYPE_1},
}


def match_expectations(path, expectations):
    """Return the conditions of `expectations` by the source of their cell in the notebook `path`.

    Raises `pytest.UsageError` unless each snippet occurs in exactly one code cell.
    """
    cells = nbformat.read(path, as_version=4).cells
    sources = [cell.source for cell in cells if cell.cell_type == "code"]
    conditions = {}
    for snippet, condition in expectations.items():
        matches = [source for source in sources if snippet in source]
        if len(matches) != 1:
            raise pytest.UsageError(
                f"{snippet!r} occurs in {len(matches)} code cells of {path.name}, instead of one. "
                "Update EXPECTED in tests/notebook_expectations.py."
            )
        conditions.setdefault(matches[0], []).append(condition)
    return conditions


def attach_expectations(items):
    """Append the assertions of `EXPECTED` to the notebook cells among the collected `items`."""

    # Matching reads the notebook file, because `items` may be only some of its cells.
    @cache
    def get_conditions(path):
        return match_expectations(path, EXPECTED.get(path.stem, {}))

    for item in items:
        if item.path.suffix != ".ipynb":
            continue
        source = item.cell.source
        if conditions := get_conditions(item.path).get(source):
            # `run_cell` displays the cell's last expression, which tests its rendering too.
            run_statement = f"get_ipython().run_cell({source!r}).raise_error()"
            assertions = [f"assert {condition}" for condition in conditions]
            item.cell.source = "\n".join([run_statement, *assertions])
