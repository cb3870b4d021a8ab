"""The expression matrix for plots that take an AnnData instead of a run."""

from contextlib import suppress

from anndata import AnnData

from mnnlab.data.expression import Expression
from mnnlab.data.matrix_lookup import find_expression
from mnnlab.errors import InputError
from mnnlab.results.result import Result
from mnnlab.results.source import load_source


def load_plot_expression(adata: AnnData, layer: str | None) -> Expression:
    """Load `layer`, or else the matrix that the latest run recorded, or else the detected one.

    A run that was given a layer is ignored: `annotate` and `find_markers`, whose results these
    plots illustrate, do not read that layer by default either.
    """
    if layer is None:
        with suppress(InputError):  # there is no run, or its batch column or matrix is gone
            result = Result(adata)
            if result.run.inputs.layer is None:
                return load_source(result).preprocessor.expression
    return find_expression(adata, layer)
