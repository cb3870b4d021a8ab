"""Several files as the batches of one data set."""

from contextlib import suppress

import anndata as ad
import numpy as np
import pandas as pd
from anndata import AnnData
from pandas.api.types import infer_dtype

from mnnlab.data.anndata_utils import NOTES_KEY, get_named_layers
from mnnlab.data.features import get_ensembl_ids, get_gene_names, get_symbols, has_row_numbers
from mnnlab.data.gene_lists import GeneLists, load_gene_lists, store_gene_lists
from mnnlab.data.matrix_lookup import find_expression
from mnnlab.errors import InputError, format_names, warn
from mnnlab.io.batch_labels import label_batches
from mnnlab.io.gene_union import GeneUnion

_ENSEMBL = r"ENS[A-Z]*G\d+"
_MIN_SHARED_FRACTION = 0.2  # of the genes that a file detects
_MAX_LISTED_GENES = 30


def concatenate_batches(
    adatas: dict[str, AnnData], batch_key: str, has_shared_labels: bool = False
) -> AnnData:
    """Stack cells on the union of their genes, and record which genes each file measured.

    `adatas` are modified. `has_shared_labels` says that one table gave them their `batch_key`.
    """
    _move_counts_to_x(adatas)
    gene_symbols = _unify_gene_names(list(adatas.values()))
    _validate_overlap(adatas)
    union = GeneUnion.from_files(list(adatas.values()))
    measured = union.find_measured()
    _validate_shared_genes(list(adatas), union, measured)
    gene_lists = _collect_gene_lists(list(adatas.values()), union, measured)
    batch_note = label_batches(adatas, batch_key, has_shared_labels)
    joined = _stack_cells(adatas, union, batch_key)
    if gene_symbols is not None:
        joined.var["gene_ids"] = joined.var_names
        joined.var_names = gene_symbols[joined.var_names].to_numpy()
        joined.var_names_make_unique()
    store_gene_lists(joined, gene_lists)
    gene_note = _describe_genes(list(adatas), joined.var_names, union, measured)
    if note := f"{gene_note} {batch_note}".strip():
        joined.uns[NOTES_KEY] = note
        warn(note)
    return joined


def _stack_cells(adatas: dict[str, AnnData], union: GeneUnion, batch_key: str) -> AnnData:
    var = None
    if not union.listed.all():
        var = union.merge_var([adata.var for adata in adatas.values()])
        for index, name in enumerate(adatas):
            adatas[name] = union.expand(adatas[name], index)
    obs = pd.concat([adata.obs for adata in adatas.values()])
    joined = ad.concat(adatas, index_unique="-" if obs.index.has_duplicates else None, merge="same")
    if var is not None:
        joined.var = var
    # concat keeps only the columns that every file has; labels may be in just some.
    obs.index = joined.obs_names
    # A column with numbers in one file and text in another is object-typed, and becomes text.
    mixed_columns = [name for name in obs if infer_dtype(obs[name]).startswith("mixed")]
    for name in obs.columns.difference(joined.obs.columns).union(
        [batch_key, "file", *mixed_columns]
    ):
        column = obs[name]
        if name == batch_key or not pd.api.types.is_numeric_dtype(column):
            column = column.map(str, na_action="ignore").astype("category")
        joined.obs[name] = column
    return joined


def _move_counts_to_x(adatas: dict[str, AnnData]) -> None:
    """Move each file's counts to `X`, unless all files have them in the same location."""
    expressions = {}
    for name, adata in adatas.items():
        if adata.raw is not None or get_named_layers(adata):
            with suppress(InputError):
                expression = find_expression(adata)
                counts = expression.counts if expression.inverse_log else None
                expressions[name] = counts or expression
    locations = {expressions[name].location if name in expressions else "X" for name in adatas}
    if len(locations) == 1 and all(adata.raw is None for adata in adatas.values()):
        return
    for name, expression in expressions.items():
        adata = adatas[name]
        var = pd.DataFrame(expression.var).set_axis(get_gene_names(expression.var))
        adatas[name] = AnnData(
            expression.read_unnormalized(None), adata.obs, var, obsm=dict(adata.obsm)
        )
        if gene_lists := load_gene_lists(adata, expression.location, expression.gene_columns):
            store_gene_lists(adatas[name], gene_lists)


def _collect_gene_lists(adatas: list[AnnData], union: GeneUnion, measured: np.ndarray) -> GeneLists:
    """Collect each file's measured genes. A file from an earlier join has several lists."""
    masks: list[np.ndarray] = []
    codes = []
    for adata, columns, mask in zip(adatas, union.columns, measured, strict=True):
        single_list = GeneLists(np.ones((1, adata.n_vars), bool), np.zeros(adata.n_obs, int))
        file_lists = load_gene_lists(adata, "X", None) or single_list
        codes.append(len(masks) + file_lists.codes)
        for file_mask in file_lists.measured:
            masks.append(mask.copy())
            masks[-1][columns] = file_mask
    return GeneLists(np.array(masks), np.concatenate(codes))


def _unify_gene_names(adatas: list[AnnData]) -> pd.Series | None:
    """Name genes by Ensembl id if every file has ids, and return the ids' symbols."""
    ids_by_file = [get_ensembl_ids(adata.var) for adata in adatas]
    available_ids = [ids for ids in ids_by_file if ids is not None]
    if len(available_ids) < len(adatas):
        _rename_to_symbols(adatas)
        return None
    symbols_by_file = []
    for adata, ids in zip(adatas, available_ids, strict=True):
        names = get_symbols(adata.var).to_numpy()
        adata.var_names = np.where(ids.notna(), ids, adata.var_names)
        adata.var_names_make_unique()
        symbols_by_file.append(pd.Series(names, adata.var_names))
    stacked = pd.concat(symbols_by_file)
    stacked = stacked.sort_values(key=lambda names: names.str.match(_ENSEMBL), kind="stable")
    return stacked[~stacked.index.duplicated()]


def _rename_to_symbols(adatas: list[AnnData]) -> None:
    for adata in adatas:
        adata.var_names = get_symbols(adata.var).to_numpy()
    has_numbered_genes = any(has_row_numbers(adata.var) for adata in adatas)
    if has_numbered_genes and len({adata.n_vars for adata in adatas}) > 1:
        raise InputError(
            "The genes are named by their row numbers, which mean other genes in each file. Give "
            "each file's var a column feature_id or feature_name."
        )
    for adata in adatas:
        adata.var_names_make_unique()


def _validate_overlap(adatas: dict[str, AnnData]) -> None:
    """Reject files whose gene names are of different kinds."""
    (first_name, first), *later_files = adatas.items()
    for name, adata in later_files:
        genes = adata.var_names
        n_shared = len(first.var_names.intersection(genes))
        n_possible = min(first.n_vars, adata.n_vars)
        cause = _explain_mismatch(first.var_names, genes) if n_shared < n_possible / 2 else None
        if cause or n_shared < max(n_possible / 10, 2):
            raise InputError(
                f"{name!r} shares only {n_shared:,} of its {len(genes):,} genes "
                f"({format_names(genes[:2])}, …) with {first_name!r} "
                f"({format_names(first.var_names[:2])}, …). "
                f"{cause or 'Use the same gene annotation for all.'}"
            )


def _validate_shared_genes(names: list[str], union: GeneUnion, measured: np.ndarray) -> None:
    """Reject a join that leaves few genes to integrate on."""
    n_shared = measured.all(axis=0).sum()
    sizes = union.listed.sum(axis=1)
    n_detected = np.count_nonzero(union.detections, axis=1)
    if n_shared < _MIN_SHARED_FRACTION * n_detected.max():
        widest = n_detected.argmax()
        raise InputError(
            f"Joining would cut {names[widest]!r} from {sizes[widest]:,} genes to {n_shared:,}, "
            f"since {names[sizes.argmin()]!r} has only {sizes.min():,}, and integration uses the "
            "genes that all files measured. Leave that file out, or cut the others to its genes."
        )


def _describe_genes(
    names: list[str], genes: pd.Index, union: GeneUnion, measured: np.ndarray
) -> str:
    if union.listed.all():
        return ""
    sentences = [f"Joining kept all {len(genes):,} genes, though the files list different ones."]
    is_filtered = (measured & ~union.listed).any(axis=1)
    if is_filtered.any():
        sentences.append(
            f"Rare genes had been filtered from {format_names(np.array(names)[is_filtered])}, and "
            "count as 0 there."
        )
    is_partial = ~measured.all(axis=0)
    if is_partial.any():
        order = np.argsort(-union.detections.sum(axis=0)[is_partial], kind="stable")
        sentences.append(
            f"{is_partial.sum():,} genes were not measured in one or more of "
            f"{format_names(np.array(names)[~measured.all(axis=1)])}, so they are not used for "
            "integration, and are tested only where measured: "
            f"{format_names(genes[is_partial][order], _MAX_LISTED_GENES)}."
        )
    return " ".join(sentences)


def _explain_mismatch(first: pd.Index, second: pd.Index) -> str | None:
    def measure_overlap(a: pd.Index, b: pd.Index) -> float:
        return len(a.intersection(b)) / min(len(a), len(b))

    exact_overlap = measure_overlap(first, second)
    if (first.str.match(_ENSEMBL).mean() > 0.5) != (second.str.match(_ENSEMBL).mean() > 0.5):
        return "One has Ensembl ids and the other gene symbols. Convert one to the other's."
    if measure_overlap(first.str.upper(), second.str.upper()) > exact_overlap + 0.2:
        return (
            "The names differ in case, as human and mouse genes do. Rename one side to its "
            "orthologues, or roughly with adata.var_names = adata.var_names.str.upper()."
        )
    if (
        measure_overlap(*(n.str.replace(r"\.\d+$", "", regex=True) for n in (first, second)))
        > exact_overlap + 0.2
    ):
        return "The ids differ in their version suffix. Remove the part after the dot."
    return None
