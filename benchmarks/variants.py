"""Run a variant: a method with changed options, or with changed constants of mnnet.

A variant is written as `mnnet:rounds=1:network._RIDGE=0.8`. Values are JSON. A name that contains a
dot is a constant in a module of `mnnlab.methods.mnnet`.
"""

import json
from contextlib import ExitStack
from unittest.mock import patch

from anndata import AnnData

import mnnlab


def integrate_variant(adata: AnnData, variant: str, **kwargs: object) -> mnnlab.Result:
    """Integrate `adata` from its counts, or from `X_pca` if it has no genes."""
    method, *assignments = variant.split(":")
    use_rep = None if adata.n_vars else "X_pca"
    options = {}
    with ExitStack() as patches:
        for assignment in assignments:
            name, value = assignment.split("=")
            if "." in name:
                patches.enter_context(patch(f"mnnlab.methods.mnnet.{name}", json.loads(value)))
            else:
                options[name] = json.loads(value)
        return mnnlab.integrate(
            adata, batch_key="batch", method=method, use_rep=use_rep, **options, **kwargs
        )
