"""Integration of a subset of a run's cells, with the run's settings."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from mnnlab.data.expression import make_names_unique
from mnnlab.errors import MnnlabWarning
from mnnlab.methods.integrate import integrate
from mnnlab.methods.registry import find_method
from mnnlab.methods.task import build_task
from mnnlab.results.result import Result
from mnnlab.results.source import RunSource


def integrate_subset(
    method: str, source: RunSource, rows: np.ndarray, batches: np.ndarray | None = None
) -> Result:
    """Integrate `rows` of `source` in a new AnnData. `batches` replaces their batches."""
    task = build_task(source)
    design = task.design.subset_cells(rows)
    option_names = set(find_method(method).options.model_fields)
    kwargs: dict[str, Any] = task.options.model_dump(include=option_names)

    obs = pd.DataFrame({"batch": design.batches.to_categorical()}, rows.astype(str))
    if batches is not None:
        obs["batch"] = batches
    if design.labels:
        obs["label"] = design.labels.to_categorical()
        kwargs["label_key"] = "label"
    if design.protected:
        obs["protected"] = design.protected.to_categorical()
        kwargs["protect_key"] = "protected"

    if task.optional_preprocessor is None:
        subset = AnnData(obs=obs)
    else:
        expression = task.preprocessor.expression
        var = expression.get_var().set_axis(make_names_unique(expression.genes))
        subset = AnnData(expression.read_unnormalized(None, rows), obs, var)
        kwargs["layer"] = "X:log" if expression.inverse_log else f"X:{expression.value_type}"
    if task.input_embedding is not None:
        subset.obsm["start"] = task.input_embedding[rows]
        kwargs["use_rep"] = "start"

    # Warnings would be about the subset, which the user never sees.
    with warnings.catch_warnings(action="ignore", category=MnnlabWarning):
        return integrate(
            subset,
            batch_key="batch",
            method=method,
            rng=task.seed,
            device=str(task.device),
            **kwargs,
        )
