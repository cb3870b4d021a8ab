"""Write the viewer."""

import os
from collections.abc import Sequence
from numbers import Real
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData

from mnnlab.core.sampling import resolve_seed
from mnnlab.data.matrix_lookup import require_anndata
from mnnlab.data.obs_columns import BatchKey
from mnnlab.data.text import to_key_list
from mnnlab.errors import InputError, translate_memory_errors
from mnnlab.io.atomic import write_atomically
from mnnlab.viewer.gene_tests import validate_test_tables
from mnnlab.viewer.inputs import load_expression, load_umaps, resolve_columns, resolve_keys
from mnnlab.viewer.page import Viewer, render_page
from mnnlab.viewer.payload import build_payload

_BYTES_PER_MEGABYTE = 1_000_000
_MIN_MEGABYTES = 6  # plotly takes about 5
_MAX_MEGABYTES = 500  # Chromium cannot hold a longer string


@translate_memory_errors
def write_viewer(
    adata: AnnData,
    path: str | os.PathLike[str],
    *,
    key: str | Sequence[str] | None = None,
    group_key: str | None = None,
    sample_key: BatchKey | None = None,
    condition_key: str | None = None,
    columns: str | Sequence[str] = (),
    tests: pd.DataFrame | Sequence[pd.DataFrame] | None = None,
    layer: str | None = None,
    title: str = "Cells and genes",
    max_megabytes: float = 25,
    rng: int = 0,
) -> Viewer:
    """Write one offline HTML file in which to explore the UMAPs and look up any gene.

    The file contains cell names and uncorrected expression values. Of `adata.obs`, it contains
    only the runs' batches, the columns of the parameters below, and those that a report computed,
    such as `mnnlab_cluster`. If the cells do not fit in `max_megabytes`, a sample that retains
    rare groups is drawn. Summaries always use all cells.

    Parameters
    ----------
    adata
        AnnData with a run or with `obsm["X_umap"]`, in memory or backed.
    path
        Path of the file, which must end in `.html`. An existing file is replaced.
    key
        Keys of the runs or `obsm` embeddings to draw. If `None`, every run and the uncorrected
        data are drawn. `"X_uncorrected"` is computed if `adata` lacks it, and is not stored.
    group_key
        Column of `adata.obs` with cell types or clusters. If `None`, it is that of `tests`, or
        else the labels of a supervised run, or else the latest clusters or annotation.
    sample_key
        Column of `adata.obs` that identifies samples, or a list of columns to combine. If `None`,
        it is that of `tests`, or else the latest run's `batch_key`.
    condition_key
        Column of `adata.obs` with conditions. If `None`, it is that of `tests`, or else the latest
        `protect_key`.
    columns
        Further columns of `adata.obs` to color and split by.
    tests
        A table of `compare_conditions` or `find_markers`, or a list of them.
    layer
        Layer name, `"X"` or `"raw"`. If `None`, the matrix is detected.
    title
        Title of the page.
    max_megabytes
        Maximum size of the file, from 6 to 500.
    rng
        Random seed for the sample of cells.

    Returns
    -------
    An object that displays the viewer in a notebook, with these attributes.

    - `path`: the file.
    - `n_cells`: the number of cells in `adata`, which the summaries use.
    - `n_drawn_cells`: the number of cells on the UMAPs.
    - `n_expression_cells`: the number of those that can be colored by a gene.

    A run that has no UMAP gets one in `obsm["X_umap_of_<run>"]`, as in `plot`.

    Raises
    ------
    InputError
        If a run, column or layer does not exist, `tests` is not such a table, or `path` or
        `max_megabytes` is invalid.

    Examples
    --------
    >>> mnnlab.integrate(adata, batch_key="sample")
    >>> markers = mnnlab.find_markers(adata, group_key="cell_type", batch_key="sample")
    >>> mnnlab.write_viewer(adata, "viewer.html", tests=markers, columns=["condition"])
    """
    require_anndata(adata)
    output_path = _validate_path(path)
    if not isinstance(max_megabytes, Real) or not _MIN_MEGABYTES <= max_megabytes <= _MAX_MEGABYTES:
        raise InputError(
            f"max_megabytes={max_megabytes!r} is invalid. Use a number from {_MIN_MEGABYTES} to "
            f"{_MAX_MEGABYTES}.",
            parameter="max_megabytes",
        )
    generator = np.random.default_rng(resolve_seed(rng))
    tables = validate_test_tables(tests)
    keys = resolve_keys(adata, key)
    viewer_columns = resolve_columns(
        adata, keys, tables, group_key, sample_key, condition_key, to_key_list(columns)
    )
    expression = load_expression(adata, layer)
    umaps = load_umaps(adata, keys)

    max_bytes = max_megabytes * _BYTES_PER_MEGABYTE - len(render_page(title, {"genes": True}))
    payload = build_payload(adata, expression, umaps, viewer_columns, tables, max_bytes, generator)
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(render_page(title, payload))
    n_expression_cells = payload["expression"]["cellCount"] if expression else 0
    return Viewer(output_path, adata.n_obs, payload["cells"]["count"], n_expression_cells)


def _validate_path(path: object) -> Path:
    if isinstance(path, str | os.PathLike):
        output_path = Path(path).expanduser()
        if output_path.suffix.lower() in (".html", ".htm") and not output_path.is_dir():
            return output_path
    raise InputError(
        f"path={path!r} is not an HTML file. Use a name such as 'viewer.html'.", parameter="path"
    )
