"""The data of a viewer, and the division of the file's size among its parts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData

from mnnlab.data.expression import Expression
from mnnlab.data.gene_lists import load_gene_lists
from mnnlab.pl.style import PALETTE
from mnnlab.viewer.cell_values import estimate_cell_size, pack_cell_values
from mnnlab.viewer.cells import MAX_DRAWN_CELLS, Categories, Column, order_cells, pack_cells
from mnnlab.viewer.gene_tests import pack_tests
from mnnlab.viewer.packing import (
    Packed,
    measure_size,
    pack_gene_blocks,
    pack_integers,
    pack_strings,
)
from mnnlab.viewer.scan import scan_expression
from mnnlab.viewer.summaries import Summary, pack_summaries, plan_summaries

# Each part may use this fraction of the bytes that remain. Cells' expression gets the rest.
_TESTS_FRACTION = 0.25
_SUMMARIES_FRACTION = 0.4
_CELLS_FRACTION = 0.4
_RESERVED_BYTES = 1000  # the keys that join the parts


@dataclass(frozen=True)
class ViewerColumns:
    """The columns to show, by title, and the titles of those with a role."""

    by_title: dict[str, Column]
    group: str | None
    sample: str | None
    condition: str | None

    def get_categories(self, title: str | None) -> tuple[str, Categories] | None:
        """Return `title` and its column, if that exists and is categorical."""
        column = self.by_title.get(title or "")
        return (title, column) if title and isinstance(column, Categories) else None


def build_payload(
    adata: AnnData,
    expression: Expression | None,
    umaps: Mapping[str, np.ndarray],
    columns: ViewerColumns,
    tests: Sequence[pd.DataFrame],
    max_bytes: float,
    rng: np.random.Generator,
) -> Packed:
    """Build the JSON value that the page's script reads, of at most `max_bytes`."""
    cell_order = order_cells(columns.by_title.values(), adata.n_obs, rng)
    payload: Packed = {
        "cellCount": adata.n_obs,
        "palette": PALETTE,
        "groupTitle": columns.group,
        "sampleTitle": columns.sample,
        "conditionTitle": columns.condition,
    }

    def get_remaining_bytes() -> float:
        return max_bytes - _RESERVED_BYTES - measure_size(payload)

    if expression is None:
        payload["cells"] = pack_cells(
            adata.obs_names, umaps, columns.by_title, cell_order, get_remaining_bytes()
        )
        return payload

    gene_table = expression.get_gene_table()
    payload["valueType"] = expression.value_type
    payload["genes"] = {name: pack_strings(gene_table[name].tolist()) for name in gene_table}
    genes = pd.Index(gene_table["gene"])
    payload["tests"] = pack_tests(tests, genes, _TESTS_FRACTION * get_remaining_bytes())

    roles = (columns.group, columns.sample, columns.condition)
    all_cells = Summary("All cells", Categories(np.zeros(adata.n_obs, int), ["All cells"]), [""])
    summaries = [all_cells, *plan_summaries(*map(columns.get_categories, roles))]
    drawn_rows = cell_order[:MAX_DRAWN_CELLS]
    cell_size = estimate_cell_size(expression, drawn_rows)
    sampled_rows = drawn_rows[: max(1, int(get_remaining_bytes() / cell_size))]
    scan = scan_expression(expression, [summary.partition for summary in summaries], sampled_rows)

    gene_lists = load_gene_lists(adata, expression.location, expression.gene_columns)
    summary_bytes = _SUMMARIES_FRACTION * get_remaining_bytes()
    payload["summaries"] = pack_summaries(summaries, scan.totals, gene_lists, summary_bytes)
    cell_columns = columns.by_title | {
        title: values for title, values in scan.qc_metrics.items() if title not in columns.by_title
    }
    cell_bytes = _CELLS_FRACTION * get_remaining_bytes()
    payload["cells"] = pack_cells(adata.obs_names, umaps, cell_columns, cell_order, cell_bytes)
    if gene_lists and not gene_lists.measured.all():
        is_measured = gene_lists.measured.T.astype(np.uint8)
        payload["geneLists"] = {
            "count": is_measured.shape[1],
            "codes": pack_integers(gene_lists.codes[sampled_rows]),
        } | pack_gene_blocks(
            len(genes),
            is_measured.size,
            lambda block: {"isMeasured": pack_integers(is_measured[block])},
        )

    value_bytes = get_remaining_bytes()
    n_cells = min(payload["cells"]["count"], max(1, int(value_bytes / cell_size)))
    payload["expression"] = pack_cell_values(expression, scan.sampled_values, n_cells, value_bytes)
    return payload
