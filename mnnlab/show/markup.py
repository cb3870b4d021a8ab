"""HTML elements and tables. All text from users is escaped here."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from html import escape
from urllib.parse import quote

import pandas as pd

from mnnlab.show.titles import COLUMN_TITLES

_P_VALUE_COLUMNS = ("p", "p_adjusted", "p_any")
_MIN_P_VALUE = 1e-300  # smaller values underflow to zero
_MAX_NARROW_COLUMNS = 3  # a phone shows the rows of wider tables as cards
_MISSING_VALUE = "–"


@dataclass(frozen=True, repr=False)
class Html:
    """HTML that a notebook displays.

    `html + other` concatenates, and escapes `other` if it is a string. `str(html)` is the markup.

    Parameters
    ----------
    markup
        Trusted HTML. It is not escaped.
    """

    markup: str = ""

    def __str__(self) -> str:
        return self.markup

    def __html__(self) -> str:
        # MarkupSafe's protocol: Jinja templates insert the markup without escaping it.
        return self.markup

    def __add__(self, other: Html | str) -> Html:
        return Html(f"{self}{_to_markup(other)}")

    def __repr__(self) -> str:
        return "<HTML>"

    def _repr_html_(self) -> str:
        # The classes stop JupyterLab from typesetting the text between dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{self}</div>'


def render_tag(start_tag: str, content: Html | str) -> Html:
    """Wrap `content` in an element. `start_tag`, its name and any attributes, is not escaped."""
    return Html(f"<{start_tag}>{_to_markup(content)}</{start_tag.split()[0]}>")


def render_link(label: str, url: str) -> Html:
    """Render a link to the relative, unquoted `url`."""
    return render_tag(f'a href="{quote(url)}"', label)


def concatenate_html(fragments: Iterable[Html]) -> Html:
    """Concatenate `fragments` without a separator."""
    return Html("".join(map(str, fragments)))


def text(words: str) -> Html:
    """Render a paragraph.

    Parameters
    ----------
    words
        Plain text. It is escaped.

    Returns
    -------
    The paragraph.
    """
    return render_tag("p", words)


def headline(figures: Mapping[str, str]) -> Html:
    """Render a row of tiles, each with a label and a large value.

    Parameters
    ----------
    figures
        Formatted values by label.

    Returns
    -------
    The row of tiles.
    """
    tiles = (
        render_tag("div", render_tag("dt", label) + render_tag("dd", value))
        for label, value in figures.items()
    )
    return render_tag('dl class="headline"', concatenate_html(tiles))


def table(frame: pd.DataFrame | pd.Series, *, most_rows: int = 60, rest: str = "") -> Html:
    """Render a table with untruncated text, rounded numbers and readable column titles.

    Parameters
    ----------
    frame
        The table. An integer index is omitted.
    most_rows
        Maximum number of rows to render.
    rest
        Name of the file that has all rows, which is mentioned if rows are omitted.

    Returns
    -------
    The table, followed by a note if it has more than `most_rows` rows.

    Examples
    --------
    >>> mnnlab.show.table(adata.obs, most_rows=5)
    """
    frame = pd.DataFrame(frame)
    n_index_levels = 0 if pd.api.types.is_integer_dtype(frame.index) else frame.index.nlevels
    names = [*(name or "" for name in frame.index.names[:n_index_levels]), *frame.columns]
    titles = [COLUMN_TITLES.get(name, str(name)) for name in names]
    is_numeric = [False] * n_index_levels + [dtype.kind in "iuf" for dtype in frame.dtypes]

    def render_row(values: list[object], n_header_cells: int) -> Html:
        cells = []
        for index, value in enumerate(values):
            start_tag = "th" if index < n_header_cells else "td"
            if is_numeric[index]:
                start_tag += ' class="number"'
            start_tag += f' data-label="{escape(titles[index])}"'
            cells.append(render_tag(start_tag, _format_cell(value, names[index])))
        return render_tag("tr", concatenate_html(cells))

    rows = []
    for label, *values in frame.head(most_rows).itertuples(name=None):
        index_values = list(label) if isinstance(label, tuple) else [label]
        rows.append(render_row(index_values[:n_index_levels] + values, n_index_levels))
    header = render_tag("thead", render_row(list(titles), len(names)))
    body = render_tag("tbody", concatenate_html(rows))
    css_class = "table wide" if len(names) > _MAX_NARROW_COLUMNS else "table"
    html = render_tag(f'div class="{css_class}"', render_tag("table", header + body))
    if len(frame) > most_rows:
        location = f"; all are in {rest}" if rest else ""
        html += text(f"The first {most_rows} of {len(frame):,} rows{location}.")
    return html


def _to_markup(content: Html | str) -> str:
    return content.markup if isinstance(content, Html) else escape(content)


def _format_cell(value: object, column: object) -> Html | str:
    if isinstance(value, Html):
        return value
    if value is None or value is pd.NA:
        return _MISSING_VALUE
    if isinstance(value, float):
        return _format_float(value, is_p_value=column in _P_VALUE_COLUMNS)
    if pd.api.types.is_bool(value):
        return "yes" if value else "no"
    if pd.api.types.is_integer(value):
        return f"{value:,}"
    return str(value)


def _format_float(value: float, is_p_value: bool) -> str:
    if math.isnan(value):
        return _MISSING_VALUE
    if is_p_value:
        return f"{value:.1e}" if value >= _MIN_P_VALUE else f"<{_MIN_P_VALUE:.0e}"
    return format(value, ",.0f" if abs(value) >= 1000 else "z.3f")
