"""Harmony (Korsunsky et al. 2019), through harmonypy."""

from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from mnnlab.errors import MnnlabError
from mnnlab.methods.outcome import Outcome
from mnnlab.methods.registry import Options, register_method

if TYPE_CHECKING:
    from mnnlab.methods.task import Task


class HarmonyOptions(Options):
    """The options of `harmony`."""

    theta: float = Field(default=2.0, ge=0)
    """Diversity penalty. Larger values mix batches more strongly within clusters."""
    iterations: int = Field(default=10, ge=1, le=200)
    """Maximum number of iterations of clustering and correction."""


@register_method(
    "harmony",
    summary="Soft clustering with a linear correction in each cluster (harmonypy).",
    citation="Korsunsky et al. (2019), Nature Methods 16, 1289–1296.",
    options=HarmonyOptions,
    takes_embedding=True,
    package="harmonypy",
)
def run_harmony(task: Task, options: HarmonyOptions) -> Outcome:
    """Correct `task.points` with harmonypy."""
    import harmonypy
    import pandas as pd

    points = task.points
    model = harmonypy.run_harmony(
        # harmonypy infers the orientation, and assumes dimensions × cells for a square matrix.
        points.T.copy(),
        pd.DataFrame({"batch": pd.Categorical(task.design.batches.codes)}),
        "batch",
        theta=options.theta,
        nclust=int(np.clip(round(len(points) / 30), 2, 100)),
        max_iter_harmony=options.iterations,
        random_state=int(task.rng.integers(2**31)),
        verbose=False,
    )
    corrected = np.asarray(model.Z_corr, dtype=np.float32)
    if corrected.shape != points.shape:
        raise MnnlabError(
            f"harmonypy returned an embedding of shape {corrected.shape}, not {points.shape}. "
            "Install harmonypy 2 or later."
        )
    history = pd.DataFrame({"loss": list(model.objective_harmony)}).rename_axis("round")
    uncorrected_batches = dict.fromkeys(
        _find_uncorrected_batches(task, corrected),
        "Harmony found no cluster in common with another batch",
    )
    return Outcome(corrected, history=history.reset_index(), untouched=uncorrected_batches)


def _find_uncorrected_batches(task: Task, corrected: np.ndarray) -> list[int]:
    """Return the codes of the batches that `corrected` leaves at `task.points`.

    Harmony gives no warning when it skips a batch that shares no cluster with another.
    """
    batches = task.design.batches
    displacements = np.abs(corrected - task.points).mean(axis=1)
    mean_displacements = np.bincount(batches.codes, displacements) / batches.sizes
    return np.flatnonzero(mean_displacements <= 1e-3 * task.points.std()).tolist()
