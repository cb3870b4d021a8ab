"""Controls that filter a long table of genes and show one page of it."""

import math

import ipywidgets as widgets
import pandas as pd

from mnnlab import show
from mnnlab.explorer.controls import FULL_LABEL_STYLE

_ROWS_PER_PAGE = 25


class PagedTable:
    def __init__(self) -> None:
        self.search = widgets.Text(
            description="Search genes", style=FULL_LABEL_STYLE, layout={"width": "230px"}
        )
        self.page = widgets.BoundedIntText(
            1, min=1, max=1, description="Page", style=FULL_LABEL_STYLE, layout={"width": "130px"}
        )
        self.only_significant = widgets.Checkbox(
            True, description="Only significant", indent=False, layout={"width": "auto"}
        )
        self.controls = [self.search, self.page, self.only_significant]

    def render_page(self, table: pd.DataFrame) -> show.Html:
        """Render the selected page of the rows of `table` that pass the filters."""
        names = table["gene"] + " " + table["symbol"] if "symbol" in table else table["gene"]
        is_match = names.str.contains(self.search.value.strip(), case=False, regex=False)
        if self.only_significant.value:
            is_match &= table["significant"]
        matches = table[is_match]
        self.page.max = max(math.ceil(len(matches) / _ROWS_PER_PAGE), 1)
        start = _ROWS_PER_PAGE * (self.page.value - 1)
        status = f"Page {self.page.value} of {self.page.max:,}, with {len(matches):,} rows in all."
        return show.text(status) + show.table(matches.iloc[start : start + _ROWS_PER_PAGE])
