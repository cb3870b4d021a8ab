import pytest
from matplotlib.text import Text

from mnnlab.pl.style import Plot


@pytest.fixture
def fast_figures(monkeypatch, tmp_path):
    """Work in `tmp_path`, without the slow UMAPs and rendering that the JupyterLab test covers."""

    def render_fingerprint(figure):
        images = [image.get_array().tobytes() for axes in figure.axes for image in axes.images]
        texts = [text.get_text() for text in figure.findobj(Text)]
        return f"<img> {figure.caption} {hash(tuple(images))} {texts}"

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mnnlab.tools.umap.embed_points", lambda points, _: points[:, :2])
    monkeypatch.setattr("mnnlab.pl.panels._PANEL_PIXELS", 200)
    monkeypatch.setattr(Plot, "_repr_html_", render_fingerprint)
