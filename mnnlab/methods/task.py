"""The input of an integration method."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from torch import Tensor

from mnnlab.core.device import to_float_tensor, to_index_tensor
from mnnlab.data.expression import make_names_unique
from mnnlab.data.groups import Design
from mnnlab.errors import InputError
from mnnlab.methods.registry import METHODS, Options
from mnnlab.preprocess.preprocessor import Preprocessor
from mnnlab.results.source import RunSource, UncorrectedData


@dataclass
class Task(UncorrectedData):
    """The input of an integration method, which must not modify it.

    `integrate` builds the task. Most methods need only `points` or `counts()`, and `batches`.

    Parameters
    ----------
    design
        The batches, the labels if the method is supervised, and the `protect_key` conditions
        (`design.protected`). Each has `codes` and `names`.
    options
        The method's validated options.
    seed
        Seed for every random choice.
    device
        The torch device to compute on.
    input_embedding
        The embedding that `use_rep` named, or `None`.
    optional_preprocessor
        The expression matrix and its PCA, or `None` if the data has no genes.
    """

    design: Design
    options: Any
    seed: int
    device: torch.device
    input_embedding: np.ndarray | None
    optional_preprocessor: Preprocessor | None

    @cached_property
    def rng(self) -> np.random.Generator:
        """A NumPy generator, seeded with `seed`."""
        return np.random.default_rng(self.seed)

    @cached_property
    def batches(self) -> Tensor:
        """Each cell's batch code, where 0 is the largest batch."""
        return self.to_index_tensor(self.design.batches.codes)

    @cached_property
    def types(self) -> Tensor:
        """Each cell's label code, or -1 if it is unlabelled. All zeros if there are no labels."""
        if self.design.labels is None:
            return torch.zeros_like(self.batches)
        return self.to_index_tensor(self.design.labels.codes)

    def counts(self) -> AnnData:
        """Read the raw counts of the highly variable genes.

        Returns
        -------
        AnnData with the counts in `X`, `obs["batch"]`, and `obs["label"]` if the method is
        supervised.

        Raises
        ------
        InputError
            If the integrated matrix does not hold counts.
        """
        expression = self.preprocessor.expression
        genes = self.preprocessor.genes
        if expression.counts:
            genes = expression.counts.find_columns(expression.genes[genes])
            expression = expression.counts
        if expression.value_type != "counts" or expression.inverse_log:
            raise InputError(
                f"This method needs counts, which {expression.location} does not hold."
            )
        columns = {"batch": self.design.batches.to_categorical()}
        if self.design.labels:
            columns["label"] = self.design.labels.to_categorical()
        obs = pd.DataFrame(columns).rename(index=str)
        var = pd.DataFrame(index=make_names_unique(expression.genes)[genes])
        return AnnData(expression.read_unnormalized(genes), obs, var)

    def mapped(self, network: Callable[[Tensor], Tensor], rows: np.ndarray | None = None) -> Tensor:
        """Apply `network` to the log expression of the highly variable genes, in chunks of cells.

        Parameters
        ----------
        network
            Function from a dense `(n_chunk_cells, n_genes)` tensor to one output row per cell.
        rows
            Ascending row indices of the cells. If `None`, all cells.

        Returns
        -------
        The concatenated outputs, with one row per cell.
        """
        expression = self.preprocessor.expression
        genes = self.preprocessor.genes
        n_cells = len(self.batches if rows is None else rows)
        chunks = expression.map_chunks(
            lambda chunk, _: expression.log_normalize(chunk, genes).toarray(),
            "Correcting cells",
            rows,
        )
        output = torch.empty(0)
        start = 0
        for log_expression in chunks:
            chunk_output = network(self.to_float_tensor(log_expression))
            if start == 0:
                # Small outputs kept between large temporary arrays would fragment the heap.
                output = chunk_output.new_empty(n_cells, chunk_output.shape[1])
            output[start : start + len(chunk_output)] = chunk_output
            start += len(chunk_output)
        return output

    def to_float_tensor(self, array: Any) -> Tensor:
        """Convert `array` to a float32 tensor on `device`."""
        return to_float_tensor(array, self.device)

    def to_index_tensor(self, array: Any) -> Tensor:
        """Convert `array` to an int64 tensor on `device`."""
        return to_index_tensor(array, self.device)


def build_task(source: RunSource) -> Task:
    """Build the task that runs the method of `source` again, with its stored options."""
    run = source.run
    schema = METHODS[run.method].options if run.method in METHODS else Options
    options = schema(
        **{name: run.settings[name] for name in schema.model_fields if name in run.settings}
    )
    return Task(
        source.design,
        options,
        source.seed,
        source.device,
        source.input_embedding,
        source.optional_preprocessor,
    )
