"""The batch of each cell when files are joined."""

import re

import pandas as pd
from anndata import AnnData

from mnnlab.data.text import format_value
from mnnlab.errors import format_names


def label_batches(adatas: dict[str, AnnData], batch_key: str, has_shared_labels: bool) -> str:
    """Set each file's `batch_key`, `file` and `barcode`, and describe any renaming.

    A file's own column is its batch, unless that would give every cell the same, or the files
    each number their own batches. `has_shared_labels` rules out the latter.
    """
    labels = {
        name: {format_value(value) for value in adata.obs[batch_key].dropna().unique()}
        for name, adata in adatas.items()
        if batch_key in adata.obs
    }
    is_constant = len(labels) > 1 and len(set().union(*labels.values())) == 1
    numbered_files = [] if has_shared_labels else _find_numbered_files(labels, batch_key)
    for name, adata in adatas.items():
        for column, values in (("file", name), ("barcode", adata.obs_names)):
            if column not in adata.obs:
                adata.obs[column] = values
        if name in labels and (is_constant or numbered_files):
            adata.obs[f"{batch_key}_in_file"] = adata.obs[batch_key]
        if is_constant or name not in labels:
            adata.obs[batch_key] = name
        elif name in numbered_files:
            numbers = adata.obs[batch_key].astype(object).map(format_value, na_action="ignore")
            adata.obs[batch_key] = f"{name}-" + numbers.astype(str)
    if not numbered_files:
        return ""
    return (
        f"{format_names(numbered_files)} each number their own batches, so {batch_key!r} now "
        f"starts with the file's name. If equal numbers are one batch, use '{batch_key}_in_file'."
    )


def _find_numbered_files(labels: dict[str, set[str]], batch_key: str) -> list[str]:
    """Find the files whose labels are positions, as `anndata.concat` gives, if they clash."""
    pattern = rf"(?i)(?:(?:batch|{re.escape(batch_key)})[ _.-]?)?(\d+)"

    def is_numbered(file_labels: set[str]) -> bool:
        matches = [re.fullmatch(pattern, label) for label in file_labels]
        numbers = [int(match[1]) for match in matches if match]
        return len(numbers) == len(matches) > 0 and min(numbers) <= 1

    numbered = {name: values for name, values in labels.items() if is_numbered(values)}
    all_labels = pd.Index([label for values in numbered.values() for label in values])
    is_clash = all_labels.has_duplicates and max(map(len, numbered.values())) > 1
    return list(numbered) if is_clash else []
