"""Integer encodings of each cell's batch, label and condition."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mnnlab.data.text import format_value
from mnnlab.errors import build_unknown_name_error

REST_GROUP = "rest"  # in a contrast, the union of all other groups


@dataclass(frozen=True)
class Groups:
    """A partition of the cells, with groups in descending order of size.

    Ordering by size makes results independent of how groups are named and cells are sorted.
    """

    codes: np.ndarray
    """Each cell's index into `names`, or -1 if it has no group."""
    names: tuple[str, ...]

    @classmethod
    def from_series(cls, column: pd.Series | pd.Categorical | np.ndarray) -> Groups:
        """Encode a column. Missing and blank values get the code -1."""
        codes, values = pd.factorize(pd.Series(column))
        return cls.from_codes(codes, [format_value(value) for value in values])

    @classmethod
    def from_codes(cls, codes: np.ndarray, names: Sequence[str]) -> Groups:
        """Merge groups of equal name, drop blank and empty groups, and order the rest by size."""
        nonblank_names = pd.Series([name if name.strip() else None for name in names])
        merged_codes, distinct_names = pd.factorize(nonblank_names)
        # The appended entry maps the code -1 to itself.
        codes = np.append(merged_codes, -1)[codes]
        sizes = np.bincount(codes + 1, minlength=len(distinct_names) + 1)[1:]
        order = np.argsort(-sizes, kind="stable")
        codes = np.append(np.argsort(order), -1)[codes]
        return cls(codes, tuple(distinct_names[order[: np.count_nonzero(sizes)]]))

    def __len__(self) -> int:
        return len(self.names)

    @property
    def sizes(self) -> np.ndarray:
        """The number of cells in each group."""
        return np.bincount(self.codes + 1, minlength=len(self) + 1)[1:]

    def to_categorical(self) -> pd.Categorical:
        return pd.Categorical.from_codes(self.codes, pd.Index(self.names, dtype=object))

    def select_rows(self, rows: np.ndarray) -> Groups:
        """Select `rows` without re-encoding, so that codes stay comparable."""
        return Groups(self.codes[rows], self.names)

    def subset_cells(self, rows: np.ndarray) -> Groups:
        """Select `rows`, drop the groups that become empty, and order the rest by size."""
        return self.from_codes(self.codes[rows], self.names)

    def rename_groups(self, names: Sequence[str]) -> Groups:
        """Apply a new name to each group. Equal names merge, and a blank name drops its group."""
        return self.from_codes(self.codes, names)

    def get_code(self, name: str, description: str) -> int:
        """Return the code of `name`. `description` says what a group is, for the error message."""
        if name not in self.names:
            raise build_unknown_name_error(description, name, self.names)
        return self.names.index(name)


@dataclass(frozen=True)
class Design:
    """The batches of an experiment, and optionally its cell-type labels and conditions."""

    batches: Groups
    labels: Groups | None = None
    notes: tuple[str, ...] = ()
    """Messages on how the labels were interpreted."""
    protected: Groups | None = None
    """Conditions whose differences are not batch effects."""

    def subset_cells(self, rows: np.ndarray) -> Design:
        """Select `rows`, and re-encode every partition."""
        return Design(
            batches=self.batches.subset_cells(rows),
            labels=self.labels.subset_cells(rows) if self.labels else None,
            protected=self.protected.subset_cells(rows) if self.protected else None,
        )

    @property
    def stratum_codes(self) -> np.ndarray:
        """One code for the cells that should mix: those of one label and protected condition."""
        label_codes = self.labels.codes + 1 if self.labels else np.zeros_like(self.batches.codes)
        if not self.protected:
            return label_codes
        return label_codes * len(self.protected) + self.protected.codes

    @property
    def condition_codes(self) -> np.ndarray:
        """Each cell's protected condition, or zeros if none is protected."""
        return self.protected.codes if self.protected else np.zeros_like(self.batches.codes)

    def count_cells(self) -> pd.DataFrame:
        """Count cells by label (rows) and batch (columns). Unlabelled cells form the last row."""
        label_names = list(self.labels.names) if self.labels else []
        label_codes = self.labels.codes if self.labels else np.full(len(self.batches.codes), -1)
        counts = np.zeros((len(label_names) + 1, len(self.batches)), dtype=int)
        np.add.at(counts, (label_codes, self.batches.codes), 1)
        table = pd.DataFrame(counts, [*label_names, "(no label)"], list(self.batches.names))
        return table if counts[-1].any() else table.iloc[:-1]
