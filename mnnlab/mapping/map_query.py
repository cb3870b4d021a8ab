"""Map query cells into a finished integration, which does not change."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from mnnlab.core.device import resolve_device, to_float_tensor, to_numpy
from mnnlab.core.sampling import resolve_seed
from mnnlab.data.anndata_utils import suppress_anndata_warnings
from mnnlab.data.expression import Expression
from mnnlab.data.groups import Groups
from mnnlab.data.history import record_arguments, record_details, record_step
from mnnlab.data.matrix_lookup import find_expression, require_anndata, require_writable
from mnnlab.data.obs_columns import BatchKey, encode_labels
from mnnlab.data.runs import RunRecord, delete_run, get_umap_key, load_umap
from mnnlab.errors import InputError, format_names, translate_memory_errors, warn
from mnnlab.mapping.label_transfer import REFERENCE_SAMPLE_SIZE
from mnnlab.mapping.query_batches import (
    encode_query_batches,
    find_file_batch_key,
    group_by_measured_genes,
    split_batch_rows,
)
from mnnlab.mapping.query_embedding import (
    MappedBatch,
    QueryBatch,
    map_batches,
    map_panel,
    project_batches,
    read_query_inputs,
)
from mnnlab.mapping.reference import FixedReference
from mnnlab.mapping.shared_genes import MatchedGenes, find_gene_panel
from mnnlab.preprocess.droplets import validate_droplets_filtered
from mnnlab.results.result import Result, to_result
from mnnlab.tools.umap import project_to_umap

_MAPPABLE_METHODS = ("mnnet", "smnnet")
_MISSING_GENES_WARNING_FRACTION = 0.1


class _GeneSummary(NamedTuple):
    """The field names are keys of `uns["mnnlab_mapping"]`."""

    n_genes: int
    missing_genes: np.ndarray
    panel_genes: int


@translate_memory_errors
@record_step("input")
def map_query(
    query: AnnData,
    reference: AnnData | Result,
    *,
    label_key: str | None = None,
    batch_key: BatchKey | None = None,
    key: str | None = None,
    layer: str | None = None,
    rng: int = 0,
    device: str = "auto",
) -> None:
    """Map query cells into a reference's `mnnet` or `smnnet` embedding, and transfer labels.

    Each batch of the query is aligned by itself to the fixed reference, so its result does not
    depend on the other batches. Genes are matched by Ensembl ID, then by name or symbol. A batch
    with fewer than half of the reference's variable genes is treated as a targeted panel, which
    requires the reference's expression matrix.

    Parameters
    ----------
    query
        The cells to map, with raw counts or log-normalized values. It is modified in place.
    reference
        AnnData with a run of `mnnet` or `smnnet`, or that run's `Result`. It is not modified.
    label_key
        Column of the reference's `obs`, such as cell types or clusters, to predict for the query.
    batch_key
        Column of `query.obs` that identifies batches, or a list of columns to combine.
        If `None`, each sample that `read` joined is a batch, and any other query is one batch.
    key
        The reference's run, as a key of its `obsm`. If `None`, its latest run of either method.
    layer
        The query's layer name, `"X"` or `"raw"`. If `None`, the matrix is detected.
    rng
        Random seed.
    device
        `"cpu"`, `"cuda"`, or `"auto"` to use a GPU if one is available.

    Returns
    -------
    None
        Sets these fields of `query`. The last three require `label_key`.

        `obsm[key]`
            Coordinates in the reference's embedding.
        `obsm["X_umap_of_<run>"]`
            Coordinates on the run's UMAP, if the reference has one.
        `uns["mnnlab_mapping"]`
            The run's `key`, its number of variable genes `n_genes`, the `missing_genes` that some
            batch lacks, and the number of `panel_genes`, which is 0 unless a batch is a panel.
        `obs["<label_key>_predicted"]`
            The predicted label.
        `obs["<label_key>_confidence"]`
            Its confidence, from 0 to 1. A value below 0.5 suggests a type that the reference lacks.
        `obsm["<label_key>_scores"]`
            A table with each label's fraction of the neighbors' votes.

    Raises
    ------
    InputError
        If the reference has no usable run, a column is missing, or the query has scaled values,
        shares too few genes, or is the reference itself.

    Examples
    --------
    >>> mnnlab.integrate(reference, batch_key="sample")
    >>> mnnlab.map_query(query, reference, label_key="cell_type")
    >>> query.obs[["cell_type_predicted", "cell_type_confidence"]]
    """
    require_writable(query)
    result = mappable_run(reference, key)
    torch_device = resolve_device(device)
    if query is result.adata:
        raise InputError("The query is the reference itself. Pass the new cells as `query`.")
    labels = encode_labels(result.adata.obs, label_key) if label_key else None
    batch_key = batch_key or find_file_batch_key(query)
    batches = encode_query_batches(query, batch_key)
    seed = resolve_seed(rng)

    fixed_reference = FixedReference.from_result(result, labels, torch_device)
    if result.fit.variable_genes and not result.run.inputs.use_rep:
        mapped, gene_summary = _map_expression(query, layer, batches, fixed_reference, seed)
    else:
        inputs = read_query_inputs(query, result)
        query_batches = [QueryBatch(rows, inputs[rows]) for rows in split_batch_rows(batches)]
        mapped = map_batches(query_batches, None, fixed_reference, seed)
        gene_summary = _GeneSummary(n_genes=0, missing_genes=np.array([], str), panel_genes=0)
    unaligned_codes = [batches.codes[batch.rows[0]] for batch in mapped if not batch.is_aligned]
    if unaligned_codes:
        _warn_of_unaligned_batches(batches, unaligned_codes)

    order = np.argsort(np.concatenate([batch.rows for batch in mapped]))
    with suppress_anndata_warnings():
        _store_coordinates(query, mapped, order, fixed_reference)
        if label_key and labels:
            _store_predictions(query, mapped, order, labels, label_key)
        query.uns["mnnlab_mapping"] = {"key": result.key, **gene_summary._asdict()}
    record_arguments(reference=result.adata, key=result.key, batch_key=batch_key, rng=seed)
    record_details(n_batches=len(batches), n_unaligned_batches=len(unaligned_codes))
    record_details(max_voting_cells=REFERENCE_SAMPLE_SIZE)


def mappable_run(reference: AnnData | Result, key: str | None = None) -> Result:
    """Return the run of a reference that `map_query` would use.

    Parameters
    ----------
    reference
        AnnData with a run of `mnnet` or `smnnet`, or that run's `Result`.
    key
        The run, as a key of `reference.obsm`. If `None`, the latest run of either method.

    Returns
    -------
    Result
        The run, with its stored fit.

    Raises
    ------
    InputError
        If there is no such run, or it was made by another method, was saved without its fit, or
        has changed since it was fitted.
    """
    if key is None and not isinstance(reference, Result):
        key = _find_latest_mappable_key(reference)
    result = to_result(reference, key)
    remedy = "Integrate it with 'mnnet' or 'smnnet'."
    if result.method not in _MAPPABLE_METHODS:
        raise InputError(
            f"The reference's run {result.key!r} was made by {result.method!r}. {remedy}"
        )
    if result.fit.fitted is None:
        raise InputError(f"The reference's run {result.key!r} was saved without its fit. {remedy}")
    if result.run.is_outdated(result.to_anndata()):
        raise InputError(
            f"The reference's run {result.key!r} has been edited, or joined with other cells, so "
            "its fit does not describe them. Integrate the reference again."
        )
    return result


def _find_latest_mappable_key(reference: AnnData) -> str | None:
    require_anndata(reference)
    for key, run in reversed(RunRecord.load_all(reference).items()):
        if run.method in _MAPPABLE_METHODS:
            return key
    return None


def _map_expression(
    query: AnnData, layer: str | None, batches: Groups, reference: FixedReference, seed: int
) -> tuple[list[MappedBatch], _GeneSummary]:
    """Map each batch by the genes that it measured."""
    result = reference.result
    expression = _find_query_expression(query, layer, batches)
    all_genes = MatchedGenes.from_expression(expression, result)
    rows_by_batch = split_batch_rows(batches)
    groups = []
    for group_expression, batch_codes in group_by_measured_genes(query, expression, batches):
        genes = MatchedGenes.from_expression(group_expression, result)
        group_rows = [rows_by_batch[code] for code in batch_codes]
        groups.append((genes, find_gene_panel(genes, result), group_rows))
    panel_sizes = [len(panel.query.genes) for _, panel, _ in groups if panel]
    if not panel_sizes:  # a panel's cells can have as few counts as empty droplets
        validate_droplets_filtered(expression, batches)

    mapped = []
    max_missing_count = 0
    for genes, panel, group_rows in groups:
        if panel:
            mapped += map_panel(panel, group_rows, reference, seed)
        else:
            query_batches = project_batches(genes, group_rows, result, reference.centroid.device)
            mapped += map_batches(query_batches, genes, reference, seed)
            max_missing_count = max(max_missing_count, (~genes.is_present).sum())
    n_genes = len(all_genes.columns)
    if max_missing_count > _MISSING_GENES_WARNING_FRACTION * n_genes:
        subject = "The query" if len(groups) == 1 else "A batch of the query"
        warn(
            f"{subject} lacks {max_missing_count:,} of the reference's {n_genes:,} variable genes, "
            "which were set to the reference's mean. If its genes were filtered, map all of them."
        )
    missing_genes = all_genes.variable_gene_names[~all_genes.is_present]
    return mapped, _GeneSummary(n_genes, missing_genes, min(panel_sizes, default=0))


def _find_query_expression(query: AnnData, layer: str | None, batches: Groups) -> Expression:
    """Locate the query's matrix, and validate all of its values."""
    expression = find_expression(query, layer, batches)
    if expression.value_type == "scaled":
        raise InputError(
            f"The query's {expression.location} holds scaled values. Set `layer` to raw counts or "
            "log-normalized values."
        )
    for _ in expression.map_chunks(expression.validate_chunk, "Checking"):
        pass
    return expression


def _warn_of_unaligned_batches(batches: Groups, codes: list[int]) -> None:
    names = format_names(batches.names[code] for code in codes)
    location = f" in {len(codes)} of {len(batches)} batches ({names})" if len(batches) > 1 else ""
    warn(
        f"The query keeps its batch effect{location}: too few of its cells match the reference. "
        "Check that the reference is of the same tissue, and check the labels against markers."
    )


def _store_coordinates(
    query: AnnData, mapped: list[MappedBatch], order: np.ndarray, reference: FixedReference
) -> None:
    """Store the coordinates of the batches, whose concatenation `order` sorts like the query."""
    result = reference.result
    delete_run(query, result.key)  # an earlier record under this key describes other coordinates
    query.obsm[result.key] = np.concatenate([to_numpy(batch.embedding) for batch in mapped])[order]
    reference_umap = load_umap(result.to_anndata(), result.run)
    if reference_umap is not None:
        sample = reference.alignment_sample
        sample_umap = to_float_tensor(reference_umap[sample.rows], reference.centroid.device)
        coordinates = [
            project_to_umap(batch.embedding - reference.centroid, sample.embedding, sample_umap)
            for batch in mapped
        ]
        query.obsm[get_umap_key(result.key)] = np.concatenate([*map(to_numpy, coordinates)])[order]


def _store_predictions(
    query: AnnData, mapped: list[MappedBatch], order: np.ndarray, labels: Groups, label_key: str
) -> None:
    scores = np.concatenate([batch.label_scores for batch in mapped])[order]
    confidence = np.concatenate([batch.confidence for batch in mapped])[order]
    predicted = replace(labels, codes=scores.argmax(axis=1))
    query.obs[f"{label_key}_predicted"] = predicted.to_categorical()
    query.obs[f"{label_key}_confidence"] = confidence
    # HDF5 and Zarr cannot store a column whose name contains a slash.
    columns = [name.replace("/", "\N{DIVISION SLASH}") for name in labels.names]
    query.obsm[f"{label_key}_scores"] = pd.DataFrame(scores, query.obs_names, columns)
