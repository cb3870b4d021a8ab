"""Tabulate which labels of different batches denote the same cell types."""

import warnings

import numpy as np
import pandas as pd
from anndata import AnnData

from mnnlab.core.device import resolve_device, to_float_tensor
from mnnlab.core.digest import compute_digest
from mnnlab.core.sampling import sample_stratified
from mnnlab.data.anndata_utils import make_shallow_copy
from mnnlab.data.matrix_lookup import find_embedding, find_expression, require_anndata
from mnnlab.data.obs_columns import BatchKey, encode_batches, encode_design
from mnnlab.errors import MnnlabWarning, translate_memory_errors
from mnnlab.io.cache import Arrays, CacheDirectory, load_or_compute
from mnnlab.methods.integrate import integrate
from mnnlab.methods.mnnet.labels import match_batch_labels

_SAMPLE_SIZE = 10_000
_MIN_CELLS_PER_GROUP = 30


@translate_memory_errors
def match_labels(
    adata: AnnData,
    *,
    batch_key: BatchKey,
    label_key: str,
    key: str | None = None,
    key_added: str | None = None,
    layer: str | None = None,
    use_rep: str | None = None,
    cache: CacheDirectory = None,
    rng: int = 0,
    device: str = "auto",
) -> pd.DataFrame:
    """Match the labels of different batches to common cell types, as `smnnet` does.

    Two labels match if their cells mix in an embedding that was corrected without labels. This
    resolves different spellings, swapped names, per-batch cluster numbers and coarser labels.

    Parameters
    ----------
    adata
        AnnData with batches and labels. It is modified only if `key_added` is set.
    batch_key
        Column of `adata.obs` that identifies batches, or a list of columns to combine.
    label_key
        Column of `adata.obs` with each batch's labels. Unlabeled cells are ignored.
    key
        Key in `adata.obsm` of an embedding that was corrected without labels. If `None`, `mnnet`
        is run to compute one, which is not stored.
    key_added
        Column of `adata.obs` for each cell's common name. Pass it as `label_key` to methods that
        compare labels literally: `ismnn`, `smnn` and `scgen`.
    layer
        Layer name, `"X"` or `"raw"` for that run of `mnnet`. If `None`, the matrix is detected.
    use_rep
        Key in `adata.obsm` of an uncorrected embedding for that run, in place of `layer`.
    cache
        Directory in which the embedding of that run is cached for other processes, as in `score`.
    rng
        Random seed.
    device
        `"cpu"`, `"cuda"`, or `"auto"` to use a GPU if one is available.

    Returns
    -------
    pandas.DataFrame
        One row per batch and label, with these columns.

        `batch`, `label`, `cells`
            The batch, the label and their number of cells.
        `common`
            The common name. A coarser label has all the names that it covers, joined by `" + "`.
        `support`
            From 0 to 1, where 1 means that the cells mix perfectly with the other batches' cells
            of that common name. Missing if no other batch has the name.

        With `key_added`, also sets `adata.obs[key_added]`. It is missing for cells whose label is
        missing or covers several types.

    Raises
    ------
    InputError
        If a column or an embedding is missing.

    Examples
    --------
    >>> mnnlab.match_labels(adata, batch_key="study", label_key="cell_type", key_added="common")
    >>> mnnlab.integrate(adata, batch_key="study", method="ismnn", label_key="common")
    """
    require_anndata(adata)
    design = encode_design(adata.obs, batch_key, label_key)
    batches = design.batches
    labels = design.labels
    assert labels is not None
    if key is None:
        embedding = _integrate_without_labels(adata, batch_key, layer, use_rep, cache, rng, device)
    else:
        embedding = find_embedding(adata, key)
    group_codes = pd.factorize(batches.codes * (len(labels) + 1) + labels.codes)[0]
    generator = np.random.default_rng(rng)
    rows = sample_stratified(group_codes, _SAMPLE_SIZE, _MIN_CELLS_PER_GROUP, generator)
    points = to_float_tensor(embedding[rows], resolve_device(device))
    match = match_batch_labels(points, batches.select_rows(rows), labels.select_rows(rows))
    if key_added:
        type_codes = pd.Series(match.get_cell_types(batches.codes, labels.codes))
        adata.obs[key_added] = pd.Categorical(type_codes.map(match.type_names))

    batch_codes = match.groups["batch"]
    label_codes = match.groups["label"]
    common_names = [sorted(match.type_names[code] for code in types) for types in match.type_sets]
    table = pd.DataFrame(
        {
            "batch": np.array(batches.names)[batch_codes],
            "label": np.array(labels.names)[label_codes],
            "cells": design.count_cells().to_numpy()[label_codes, batch_codes],
            "common": [" + ".join(names) for names in common_names],
            "support": match.groups["support"],
        }
    )
    return table.sort_values(["common", "batch"], ignore_index=True)


def _integrate_without_labels(
    adata: AnnData,
    batch_key: BatchKey,
    layer: str | None,
    use_rep: str | None,
    cache: CacheDirectory,
    seed: int,
    device: str,
) -> np.ndarray:
    """Return the `mnnet` embedding of `adata`, without storing the run or showing its warnings."""

    def compute_arrays() -> Arrays:
        shallow_copy = make_shallow_copy(adata)
        with warnings.catch_warnings(action="ignore", category=MnnlabWarning):
            result = integrate(
                shallow_copy,
                batch_key=batch_key,
                layer=layer,
                use_rep=use_rep,
                key_added="X_unlabeled",
                cache=cache,
                rng=seed,
                device=device,
            )
        return {"embedding": find_embedding(shallow_copy, result.key)}

    if cache is None:
        return compute_arrays()["embedding"]
    batches = encode_batches(adata.obs, batch_key)
    if use_rep:
        digest: str | None = compute_digest(find_embedding(adata, use_rep))
    else:
        digest = find_expression(adata, layer, batches).compute_digest()
    inputs = ("unlabeled embedding", digest, batches.codes, seed)
    return load_or_compute(cache if digest else None, compute_arrays, *inputs)["embedding"]
