"""Settings that are read back from the steps of a history, or from the record of a run."""

from collections.abc import Sequence
from typing import Any

import mnnlab
from mnnlab.annotation.cluster_records import Clustering
from mnnlab.annotation.markers import convert_to_dict
from mnnlab.data.history import Step
from mnnlab.preprocess.thresholds import Thresholds
from mnnlab.study.settings import MethodVariant


def get_group_key(clustering: Clustering) -> str:
    """Return the column that has only the clusters, or only the subclusters, of `clustering`."""
    return clustering.lineage_key if clustering.is_nested else clustering.key


def get_written_key(step: Step) -> str | None:
    """Return the `obs` column or the run that `step` wrote."""
    return step.arguments.get("key_added") or step.details.get("key_added")


def find_last_write(steps: Sequence[Step], key: str) -> int:
    """Return the index of the last step that wrote the column or run `key`, or -1."""
    indices = (index for index, step in enumerate(steps) if get_written_key(step) == key)
    return max(indices, default=-1)


def get_markers(steps: Sequence[Step]) -> dict[str, list[str]]:
    """Return the last markers that `steps` list. Of a file or a table, they store no genes."""
    for step in reversed(steps):
        markers = step.arguments.get("markers")
        is_listed = isinstance(markers, dict) and markers.get("type") != "table"
        if is_listed:
            return convert_to_dict(step.arguments["markers"])
    return {}


def get_quality_step(filter_step: Step) -> Step:
    """Return the call of `quality` on the AnnData that gives the table `filter_step` applied."""
    records = filter_step.details["quality"]["steps"]
    arguments = records[-1]["arguments"] if records else {}
    return Step("quality", {name: value for name, value in arguments.items() if name != "data"})


def get_thresholds(steps: Sequence[Step]) -> dict[str, Any]:
    """Return the QC thresholds by which `steps` removed cells."""
    thresholds = {}
    for step in steps:
        if step.name == "filter_cells":
            for name, value in get_quality_step(step).arguments.items():
                if name in Thresholds.model_fields and isinstance(value, int | float) and value:
                    thresholds[name] = value
    return thresholds


def get_variant(result: mnnlab.Result) -> MethodVariant:
    """Return the method of `result`, with the options that differ from its defaults."""
    method = mnnlab.METHODS.get(result.method)
    defaults = method.options().model_dump(mode="json") if method else {}
    options = {
        name: result.parameters[name]
        for name, default in defaults.items()
        if result.parameters.get(name, default) != default
    }
    return MethodVariant(result.method, options)
