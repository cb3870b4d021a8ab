"""Divide a query into the batches that are mapped independently of each other."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from anndata import AnnData

from mnnlab.data.expression import Expression
from mnnlab.data.gene_lists import load_gene_lists
from mnnlab.data.groups import Groups
from mnnlab.data.history import load_steps
from mnnlab.data.obs_columns import BatchKey, encode_design


def find_file_batch_key(query: AnnData) -> BatchKey | None:
    """Return the columns that separate the samples that `read` joined, or None for one sample."""
    steps = [step for step in load_steps(query) if step.name == "read"]
    if not steps or steps[-1].details.get("n_samples", 1) < 2:
        return None
    read_key = np.ravel(steps[-1].arguments["batch_key"])[0].item()
    obs = query.obs
    keys = [
        key for key in dict.fromkeys([read_key, "file"]) if key in obs and obs[key].notna().all()
    ]
    if len(keys) == 2 and len(obs[keys].drop_duplicates()) > obs[read_key].nunique():
        return keys  # some batch spans several files
    return keys[0] if keys else None


def encode_query_batches(query: AnnData, batch_key: BatchKey | None) -> Groups:
    if batch_key:
        return encode_design(query.obs, batch_key).batches
    return Groups.from_series(np.zeros(query.n_obs))


def split_batch_rows(batches: Groups) -> list[np.ndarray]:
    """Return the ascending rows of each batch."""
    return np.split(np.argsort(batches.codes, kind="stable"), np.cumsum(batches.sizes)[:-1])


def group_by_measured_genes(
    query: AnnData, expression: Expression, batches: Groups
) -> Iterator[tuple[Expression, np.ndarray]]:
    """Yield `expression` with each distinct mask of measured genes, and that mask's batch codes.

    A batch then keeps the genes that only the files of other batches lack.
    """
    gene_lists = load_gene_lists(query, expression.location, expression.gene_columns)
    if gene_lists is None:
        yield expression, np.arange(len(batches))
        return
    is_measured = ~gene_lists.find_unmeasured(batches)
    mask_codes, _ = pd.factorize(np.array([mask.tobytes() for mask in is_measured], object))
    for mask_code in np.unique(mask_codes):
        batch_codes = np.flatnonzero(mask_codes == mask_code)
        yield replace(expression, is_measured=is_measured[batch_codes[0]]), batch_codes
