"""Samples, and the names that their paths give them."""

import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from anndata import AnnData

from mnnlab.io.matrix_file import MatrixFile
from mnnlab.io.mtx import get_sample_prefix
from mnnlab.io.paths import FILE_SUFFIX_PATTERN, derive_unique_names

_CELL_RANGER_NAME = re.compile(r"[._-]?(sample_)?(raw|filtered)_(feature|gene)_bc.*")


@dataclass(eq=False)
class Sample:
    name: str
    adata: AnnData
    matrix: MatrixFile
    matrix_name: str
    """The name of its matrix, which differs from `name` if that holds several samples."""
    aliases: frozenset[str]
    """Other names by which a sample sheet may list it: the parts of its path that not all share."""


def name_samples(adatas_by_matrix: dict[MatrixFile, dict[str, AnnData]]) -> list[Sample]:
    """Name the samples, which each matrix has by their ids, or as a single one under `""`."""
    roots = list(dict.fromkeys(matrix.root for matrix in adatas_by_matrix))
    root_names = dict(zip(roots, derive_unique_names(roots), strict=True))
    path_parts = {matrix: _list_path_parts(matrix) for matrix in adatas_by_matrix}
    shared_parts = set.intersection(*path_parts.values())
    samples = []
    qualified_names = []
    for root, root_name in root_names.items():
        matrices = [matrix for matrix in adatas_by_matrix if matrix.root == root]
        matrix_names = _name_matrices(matrices) if len(matrices) > 1 else [""]
        for matrix, matrix_name in zip(matrices, matrix_names, strict=True):
            for sample_id, adata in adatas_by_matrix[matrix].items():
                qualified_name = _join_names(matrix_name or root_name, sample_id)
                is_self_explanatory = sample_id and (
                    len(adatas_by_matrix) == 1 or not sample_id.isdigit()
                )
                name = sample_id if is_self_explanatory else qualified_name
                aliases = {sample_id, qualified_name, *(path_parts[matrix] - shared_parts)}
                aliases |= {_CELL_RANGER_NAME.sub("", alias) for alias in aliases}
                file_name = matrix_name or root_name
                samples.append(Sample(name, adata, matrix, file_name, frozenset(aliases - {""})))
                qualified_names.append(_join_names(root_name, matrix_name, sample_id))
    # Cell Ranger makes sample ids unique only within one run.
    if _has_repeated_names(samples):
        for sample, qualified_name in zip(samples, qualified_names, strict=True):
            sample.aliases |= {sample.name}
            sample.name = qualified_name
    if _has_repeated_names(samples):
        for sample in samples:
            sample.name = _join_names(sample.matrix.label, sample.name)
    return samples


def _has_repeated_names(samples: list[Sample]) -> bool:
    return len({sample.name for sample in samples}) < len(samples)


def _join_names(*names: str) -> str:
    return "-".join(filter(None, names))


def _list_path_parts(matrix: MatrixFile) -> set[str]:
    path = Path(os.path.normpath(matrix.path.absolute()))
    return {*path.parent.parts, FILE_SUFFIX_PATTERN.sub("", path.name), _get_file_prefix(matrix)}


def _get_file_prefix(matrix: MatrixFile) -> str:
    """Return the sample's name within the file name. Empty for a pipeline's fixed name."""
    if not matrix.is_pipeline_output:
        return FILE_SUFFIX_PATTERN.sub("", matrix.path.name)
    prefix = get_sample_prefix(matrix.path.name)
    return "" if _CELL_RANGER_NAME.fullmatch(prefix) else prefix


def _name_matrices(matrices: list[MatrixFile]) -> list[str]:
    """Name the matrices of one directory by the parts at which their paths diverge."""
    prefixes = [_get_file_prefix(matrix) for matrix in matrices]
    paths = [
        (*matrix.relative_path.parent.parts, prefix or matrix.path.name)
        for matrix, prefix in zip(matrices, prefixes, strict=True)
    ]
    children = defaultdict(set)
    for path in paths:
        for depth, component in enumerate(path):
            children[path[:depth]].add(component)
    branches = [
        [component for depth, component in enumerate(path) if len(children[path[:depth]]) > 1]
        or [path[-1]]
        for path in paths
    ]
    # Below the directory of a multi run comes a sample's id, even if that run has only one.
    multi_ids = [
        path[path.index("per_sample_outs") + 1] if "per_sample_outs" in path else branch[-1]
        for path, branch in zip(paths, branches, strict=True)
    ]
    candidates = [
        prefixes if all(matrix.is_pipeline_output for matrix in matrices) else [""],
        [branch[0] for branch in branches],
        multi_ids,
        ["-".join(branch) for branch in branches],
    ]
    unique_names = (
        names for names in candidates if all(names) and max(Counter(names).values()) == 1
    )
    return next(unique_names, [matrix.relative_path.as_posix() for matrix in matrices])
