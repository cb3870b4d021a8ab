"""Per-group pseudobulk tests, on the samples that have the group and measured the gene."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from anndata import AnnData

from mnnlab.conditions.ambient import find_ambient_sources
from mnnlab.conditions.comparisons import Comparison
from mnnlab.conditions.deseq import (
    run_likelihood_ratio_tests,
    run_wald_tests,
    scale_to_median_depth,
    select_expressed_genes,
)
from mnnlab.conditions.design_matrix import Model, UntestableError, build_model
from mnnlab.conditions.samples import SampleDesign
from mnnlab.core.progress import track_progress
from mnnlab.data.unmeasured import split_by_pattern

_COLUMNS = [
    "group", "gene", "comparison", "treated", "control", "mean_count", "log2_fold_change",
    "standard_error", "p", "p_adjusted", "p_group", "significant", "ambient", "reason",
]  # fmt: skip


@dataclass(frozen=True)
class PseudobulkTester:
    """The pseudobulk counts of every group, with the design to test them by."""

    design: SampleDesign
    counts_by_group: dict[str, pd.DataFrame]
    """Counts as samples × genes, the largest group first."""
    cell_counts: pd.DataFrame
    """Numbers of cells, as replicates × groups."""
    is_unmeasured: np.ndarray
    """A mask of replicates × genes."""
    min_cells: int

    @classmethod
    def from_pseudobulk(
        cls, design: SampleDesign, pseudobulk: AnnData, is_unmeasured: np.ndarray, min_cells: int
    ) -> Self:
        """Split `pseudobulk` by group. `is_unmeasured` has the rows of `design.replicates`."""
        replicate_names = design.conditions.index
        # Lookups in an index of Arrow strings convert it to objects each time.
        samples = pd.Index(pseudobulk.obs["sample"], dtype=object, name=None)
        counts = pd.DataFrame(pseudobulk.X, samples, pseudobulk.var_names.astype(object))
        rows_by_group = pseudobulk.obs.groupby("group", sort=False).indices
        counts_by_group = {group: counts.iloc[rows] for group, rows in rows_by_group.items()}
        cell_counts = pseudobulk.obs.pivot(index="sample", columns="group", values="cells")
        cell_counts = cell_counts.reindex(replicate_names).fillna(0)
        order = pd.Index(design.replicates.names).get_indexer(replicate_names)
        return cls(design, counts_by_group, cell_counts, is_unmeasured[order], min_cells)

    def test_group(self, group: str, comparison: Comparison, max_p_adjusted: float) -> pd.DataFrame:
        """Build the rows of `compare_conditions` for `group`: one without a gene if untestable."""
        try:
            table, model = self._test_measured_genes(group, comparison, run_wald_tests)
        except UntestableError as error:
            reason = f"Of the samples with {self.min_cells} such cells: {error.cause}."
            table = pd.DataFrame({"reason": [reason]}, [""])
        else:
            table = self._call_significant_genes(table, group, model, max_p_adjusted)
            table = pd.concat([table, self._describe_untested_genes(table.index, group, model)])
        table = table.reindex(columns=_COLUMNS)
        return table.assign(
            group=group,
            gene=table.index.astype(str),
            comparison=comparison.title,
            treated=comparison.treated,
            control=comparison.control,
            significant=table["significant"].eq(True),
            ambient=table["ambient"].eq(True),
        )

    def add_omnibus_tests(self, table: pd.DataFrame) -> pd.DataFrame:
        """Add `p_any` and `p_any_adjusted`, for any difference among the conditions, to `table`."""
        tests_by_group = {}
        for group in track_progress(list(self.counts_by_group), "Comparing all conditions"):
            with suppress(UntestableError):
                if build_model(self.design, None).residual_df > 0:
                    tests, _ = self._test_measured_genes(group, None, run_likelihood_ratio_tests)
                    tests_by_group[group] = tests
        if not tests_by_group:
            return table.assign(p_any=np.nan, p_any_adjusted=np.nan)
        return table.join(pd.concat(tests_by_group), on=["group", "gene"])

    def _call_significant_genes(
        self, table: pd.DataFrame, group: str, model: Model, max_p_adjusted: float
    ) -> pd.DataFrame:
        """Sort `table`, and add the columns `ambient`, `significant` and `reason`."""
        if not model.is_replicated:
            table = table.sort_values("log2_fold_change", key=abs, ascending=False)
            return table.assign(reason="Without replicates there is no test.")
        table = table.sort_values("p", kind="stable")
        is_hit = table["p_adjusted"] < max_p_adjusted
        sources = find_ambient_sources(
            self.counts_by_group, self.cell_counts, group, table.index[is_hit], model
        )
        table["ambient"] = table.index.isin(sources.index)
        table["significant"] = is_hit & (table["p_group"] < max_p_adjusted) & ~table["ambient"]
        reasons = {
            "One sample has an outlying count.": table["p"].isna(),
            "With so few samples, chance could give this.": is_hit & ~table["significant"],
        }
        table["reason"] = np.select(list(reasons.values()), list(reasons), "")
        table.loc[sources.index, "reason"] = "Ambient RNA from " + sources + " would explain it."
        return table

    def _describe_untested_genes(
        self, fitted_genes: pd.Index, group: str, model: Model
    ) -> pd.DataFrame:
        """Give `mean_count` and `reason` for each gene that is not in `fitted_genes`."""
        counts = self.counts_by_group[group].loc[model.arms.index]
        means = scale_to_median_depth(counts.to_numpy()).mean(axis=0)
        is_padding = self.is_unmeasured[self.design.conditions.index.isin(counts.index)]
        is_unmeasured = is_padding.all(axis=0)
        if is_padding.any():
            is_expressed = counts.columns.isin(select_expressed_genes(counts, model).columns)
            is_unmeasured |= is_padding.any(axis=0) & is_expressed
        reasons = {
            "The samples that measured this gene are too few.": is_unmeasured,
            "Not detected in this group.": means == 0,
        }
        reason = np.select(list(reasons.values()), list(reasons), "Too few counts to test.")
        table = pd.DataFrame({"mean_count": means, "reason": reason}, counts.columns)
        return table[~table.index.isin(fitted_genes)]

    def _test_measured_genes(
        self,
        group: str,
        comparison: Comparison | None,
        run_tests: Callable[[pd.DataFrame, Model], pd.DataFrame],
    ) -> tuple[pd.DataFrame, Model]:
        """Test each expressed gene on the samples that measured it. Also return the full model."""
        planned_model = build_model(self.design, comparison)
        counts = self.counts_by_group[group]
        has_enough_cells = self.cell_counts[group].to_numpy() >= max(self.min_cells, 1)

        def test_genes(model: Model, is_measured: np.ndarray) -> pd.DataFrame:
            measured_counts = counts.loc[model.arms.index, is_measured]
            return run_tests(select_expressed_genes(measured_counts, model), model)

        (_, is_common, _), *partial_patterns = split_by_pattern(self.is_unmeasured)
        group_model = self._restrict_model(planned_model, comparison, has_enough_cells)
        tables = [test_genes(group_model, is_common)]
        for is_included, is_measured, is_reported in partial_patterns:
            is_usable = has_enough_cells & is_included
            with suppress(UntestableError):
                model = self._restrict_model(planned_model, comparison, is_usable)
                tests = test_genes(model, is_measured)
                tables.append(tests[tests.index.isin(counts.columns[is_reported])])
        return pd.concat(tables), group_model

    def _restrict_model(
        self, planned_model: Model, comparison: Comparison | None, is_usable: np.ndarray
    ) -> Model:
        """Rebuild `planned_model` on the usable replicates, with its batches and replication."""
        usable_arms = planned_model.arms[pd.Series(is_usable, self.design.conditions.index)]
        arm_sizes = usable_arms.value_counts().reindex(planned_model.arms.unique(), fill_value=0)
        min_arm_size = 2 if planned_model.is_replicated else 1
        if arm_sizes.min() < min_arm_size:
            raise UntestableError(f"{arm_sizes.idxmin()!r} has {arm_sizes.min()}, which is too few")
        model = build_model(self.design, comparison, is_usable, planned_model.batch_keys)
        if planned_model.is_replicated and not model.is_replicated:
            raise UntestableError(f"{len(model.arms)} are too few for this design")
        return model
