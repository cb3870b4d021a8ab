"""The shared figure style, applied without changing the user's matplotlib settings."""

import base64
import io
import json
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from html import escape
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.transforms import Bbox

from mnnlab.data.text import sort_naturally

# Six Okabe-Ito colors, then the colors most distant from all earlier ones under normal vision,
# protanopia and deuteranopia. Beyond about ten groups, plots also number the groups.
PALETTE = (
    "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#5a1e00", "#4b2d4b",
    "#001e96", "#f0d287", "#1e78ff", "#e10f4b", "#4b1e69", "#873c00", "#0f96f0", "#c3d2a5",
    "#b4a54b", "#87e1ff", "#4b693c", "#004ba5", "#964b78", "#4b2d2d", "#c3e15a", "#e196a5",
    "#ff4b78", "#004bc3", "#873c87", "#e1a578", "#b4b4d2", "#c35a2d",
)  # fmt: skip
GRAY = "#d9d9d9"
FIGURE_WIDTH = 10.0  # inches
MAX_DISTINCT_COLORS = 8  # more groups than this cannot be distinguished by color alone
PRINT_DPI = 300

_RC_PARAMS = {
    "font.size": 9.5,
    "axes.titlesize": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.facecolor": "white",
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "savefig.bbox": "standard",
    "axes.facecolor": "white",
    "text.parse_math": False,  # user labels may contain dollar signs
    "text.usetex": False,
    "svg.fonttype": "none",  # the browser renders the text, in any script
    "svg.hashsalt": "mnnlab",
}


@contextmanager
def apply_plot_style() -> Iterator[None]:
    """Apply mnnlab's `rcParams` and ignore missing-font warnings. Also works as a decorator."""
    with mpl.rc_context(_RC_PARAMS), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        warnings.filterwarnings("ignore", "Matplotlib currently does not support")
        yield


class Plot(Figure):
    """A matplotlib figure with a caption, which notebooks display without pyplot."""

    caption = ""
    is_stackable = False
    """Whether each panel is legible alone, so that a narrow page may show them in one column."""

    @cached_property
    def panel_boxes(self) -> dict[Axes, Bbox]:
        """The area of each panel with its labels, as figure fractions, if known without drawing."""
        return {}

    @cached_property
    def _footnote_markers(self) -> dict[str, str]:
        """The marker, such as "[1]", of each label that was truncated."""
        return {}

    def truncate_label(self, label: object, max_length: int = 32) -> str:
        """Shorten `label` to about `max_length` characters.

        A truncated label gets a footnote marker, so that it stays unique. The caption gives its
        full text.
        """
        text = "".join(character if character.isprintable() else " " for character in str(label))
        if len(text) <= max_length:
            return text
        marker = self._footnote_markers.setdefault(text, f"[{len(self._footnote_markers) + 1}]")
        prefix = text[: max_length // 2 - 2]
        suffix = text[3 - max_length // 2 :]
        return f"{prefix}…{suffix} {marker}"

    def freeze_layout(self) -> None:
        """Position the panels once, so that their sizes are final and no drawing repeats that."""
        if engine := self.get_layout_engine():
            engine.execute(self)
            self.set_layout_engine(None)

    def savefig(self, fname: Any, **kwargs: Any) -> None:
        """Save as matplotlib does, but at 300 dpi unless `dpi` is passed or configured."""
        if mpl.rcParams["savefig.dpi"] == "figure":
            kwargs.setdefault("dpi", PRINT_DPI)
        super().savefig(fname, **kwargs)

    def _repr_html_(self) -> str:
        """Render as SVG, so that text stays sharp. Dense layers are embedded as bitmaps."""
        buffer = io.BytesIO()
        with apply_plot_style():
            engine = self.get_layout_engine()
            self.freeze_layout()  # with a layout engine, `savefig` draws everything twice
            metadata = {"Date": None, "Creator": None}
            self.savefig(buffer, format="svg", dpi=PRINT_DPI, metadata=metadata)
            stack = self._describe_stack() if self.is_stackable else None
            self.set_layout_engine(engine)
        data_url = f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
        attributes = f'src="{data_url}" alt="{escape(self.caption)}" style="max-width:100%"'
        if stack:
            attributes += f' data-stack="{escape(json.dumps(stack))}"'
        footnotes = [f"{marker} {text}." for text, marker in self._footnote_markers.items()]
        caption = escape(" ".join([self.caption, *footnotes]))
        return (
            f"<figure><img {attributes}>"
            f'<figcaption class="mathjax_ignore">{caption}</figcaption></figure>'
        )

    def _measure_panel(self, axes: Axes) -> Bbox:
        extent = axes.get_tightbbox(bbox_extra_artists=list(filter(None, [axes.get_legend()])))
        assert extent is not None
        return extent.padded(3).transformed(self.transFigure.inverted())

    def _describe_stack(self) -> list[dict[str, Any]]:
        """List the panels and legends in reading order, for the script of a report page.

        A panel has its `crop`: left, top, width and height as fractions of the figure.
        """
        items: list[dict[str, Any]] = []
        blocks: list[Figure | SubFigure] = [*self.subfigs] or [self]
        for block in blocks:
            for axes in block.axes:
                box = self.panel_boxes.get(axes) or self._measure_panel(axes)
                crop = np.round([box.x0, 1 - box.y1, box.width, box.height], 4)
                items.append({"crop": crop.tolist()})
            for legend in block.legends:
                entries = [
                    [text.get_text(), to_hex(handle.get_color())]
                    for text, handle in zip(legend.texts, legend.get_lines(), strict=True)
                ]
                items.append({"title": legend.get_title().get_text(), "entries": entries})
        return items


def create_figure(caption: str, height: float, width: float = FIGURE_WIDTH) -> Plot:
    """Create an empty figure with constrained layout. `height` and `width` are in inches."""
    figure = Plot(figsize=(width, height), layout="constrained")
    figure.caption = caption
    return figure


def create_single_panel(
    caption: str, height: float, width: float, ax: Axes | None
) -> tuple[Plot, Axes]:
    """Create a figure with one panel. If `ax` is passed, the figure only truncates labels."""
    figure = create_figure(caption, height, width)
    return figure, figure.add_subplot() if ax is None else ax


def get_root_figure(axes: Axes) -> Any:
    """Return the top-level figure of `axes`: a `Plot`, or the user's own figure."""
    return axes.get_figure(root=True)


def get_palette_color(index: int) -> str:
    """Return color `index` of the palette, which repeats."""
    return PALETTE[index % len(PALETTE)]


def assign_colors(names: Iterable[str]) -> dict[str, str]:
    """Color `names` in natural order, so that a category has the same color in every figure."""
    return {name: get_palette_color(index) for index, name in enumerate(sort_naturally(set(names)))}


def create_legend_handle(label: str, color: str, marker_size: float | None = None) -> Line2D:
    """Create a legend entry that shows a dot of `color`."""
    # The leading space keeps matplotlib from hiding labels that start with an underscore.
    return Line2D(
        [], [], marker="o", linestyle="", markersize=marker_size, color=color, label=f" {label}"
    )


def format_truncation_note(n_drawn: int, n_total: int, noun: str = "") -> str:
    """Return a caption sentence if `n_total` exceeds `n_drawn`, and otherwise an empty string."""
    if n_total <= n_drawn:
        return ""
    total = f"{n_total} {noun}" if noun else n_total
    return f" Of {total}, the first {n_drawn} are drawn."
