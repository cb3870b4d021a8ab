"""The facts of a stored run that its history step records."""

from typing import Any

from mnnlab.data.runs import RunRecord
from mnnlab.methods.registry import METHODS, REIMPLEMENTED_METHODS


def summarize_run(run: RunRecord) -> dict[str, Any]:
    """Collect the details that a methods paragraph needs, as far as `run` stored them."""
    fit = run.fit
    details: dict[str, Any] = {"run_id": fit.id, "cautions": list(fit.cautions)}
    if fit.basis and fit.source:
        details["n_genes"], details["n_pcs"] = fit.basis["loadings"].shape
        details["value_type"] = fit.source["kind"]
    if run.method in METHODS:
        details["citation"] = METHODS[run.method].citation
        details["package"] = METHODS[run.method].package
        details["is_reimplemented"] = run.method in REIMPLEMENTED_METHODS
    return details
