"""Helpers to access and copy the slots of an AnnData."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pandas as pd
from anndata import AnnData, ImplicitModificationWarning

NOTES_KEY = "mnnlab_notes"  # in `uns`, the messages of `mnnlab.read`
ANNOTATION_SLOTS = ("uns", "obsm", "varm", "obsp", "varp")


@contextmanager
def suppress_anndata_warnings() -> Iterator[None]:
    """Suppress warnings on duplicate names and on writing to a view. Both are supported."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(Observation|Variable) names are not unique")
        warnings.simplefilter("ignore", ImplicitModificationWarning)
        yield


def get_named_layers(adata: AnnData) -> dict[str, Any]:
    """Return the layers without X, which anndata lists under the key `None`."""
    return {name: adata.layers[name] for name in adata.layers if name is not None}


def make_shallow_copy(
    adata: AnnData,
    transform_matrix: Callable[[Any], Any] = lambda matrix: matrix,
    transform_table: Callable[[pd.DataFrame], pd.DataFrame] = pd.DataFrame.copy,
    **replaced_slots: Any,
) -> AnnData:
    """Make an AnnData that shares the arrays of `adata`, but not its containers.

    `transform_matrix` maps X, the layers and `.raw`, and returns `None` to drop one.
    `transform_table` maps `obs` and `var`.
    """
    layers = {name: transform_matrix(layer) for name, layer in get_named_layers(adata).items()}
    raw = None
    if adata.raw is not None and (raw_matrix := transform_matrix(adata.raw.X)) is not None:
        raw = {"X": raw_matrix, "var": transform_table(adata.raw.var), "varm": dict(adata.raw.varm)}
    slots = {name: dict(getattr(adata, name)) for name in ANNOTATION_SLOTS}
    slots |= {"obs": transform_table(adata.obs), "var": transform_table(adata.var)}
    with suppress_anndata_warnings():
        return AnnData(
            None if adata.X is None else transform_matrix(adata.X),
            layers={name: layer for name, layer in layers.items() if layer is not None},
            raw=raw,
            **slots | replaced_slots,
        )
