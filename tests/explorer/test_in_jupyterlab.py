"""The explorer in a real JupyterLab, driven through Chromium."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect

from tests.helpers import simulate_adata


def read_server_info(runtime_directory):
    """Return the contents of the server's info file, or `None` until it has been written."""
    for path in runtime_directory.glob("jpserver-*.json"):
        if path.stat().st_size:
            return json.loads(path.read_text())
    return None


@pytest.fixture
def lab_url(tmp_path):
    """Start JupyterLab, and yield a file's URL as a format string that takes its path."""
    directories = {
        f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "DATA", "RUNTIME")
    }
    token = secrets.token_hex()
    options = [
        "--no-browser",
        "--ip=127.0.0.1",
        "--allow-root",
        f"--IdentityProvider.token={token}",
        "--LabApp.news_url=",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    server = subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path, env=os.environ | directories
    )
    try:
        deadline = time.monotonic() + 90
        while not (server_info := read_server_info(tmp_path / "RUNTIME")):
            assert server.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.2)
        yield f"{server_info['url']}lab/tree/{{}}?token={token}"
    finally:
        server.terminate()
        server.wait()


def open_notebook(page, url):
    page.set_default_timeout(120_000)
    page.goto(url)
    page.get_by_text("| Idle").wait_for()


def open_report(page, title):
    page.get_by_role("link", name=title).click()
    page.frame_locator(".jp-HTMLViewer iframe").get_by_role("heading", name=title).wait_for()


@pytest.mark.slow
def test_explore_resumes_an_analysis_after_a_kernel_restart(lab_url, page, tmp_path):
    adata = simulate_adata(150, 120, n_genes=200)
    del adata.obs["cell_type"]
    adata.write_h5ad(tmp_path / "mine.h5ad")
    (tmp_path / "sub").mkdir()
    cells = [nbformat.v4.new_code_cell("import mnnlab\nmnnlab.explore()")]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "sub/a.ipynb")
    open_notebook(page, lab_url.format("sub/a.ipynb"))
    app = page.locator(".mnnlab")

    def run_cell():
        page.locator(".jp-Cell .cm-content").first.click()
        page.keyboard.press("Control+Enter")

    def click_and_wait(tab, button, expected_text):
        app.locator(".lm-TabBar-tab", has_text=tab).click()
        app.get_by_role("button", name=button, exact=button == "Cluster").click()
        app.get_by_text(expected_text).first.wait_for()

    def run_method(method):
        app.get_by_label("Method", exact=True).select_option(method)
        click_and_wait("View", "Run", f"Finished {method}")
        image = app.locator("img:visible")
        assert image.evaluate("async image => (await image.decode(), image.naturalWidth)") > 0

    run_cell()
    app.get_by_placeholder("A file, or batches").fill("../mine.h5ad")
    click_and_wait("Data", "Open", "270 cells. 2 batches in 'batch', and no labels")
    run_method("mnnet")
    click_and_wait("Clusters", "Cluster", "Found")
    for number, name in enumerate("AB", 1):
        app.get_by_label(f"cluster {number}", exact=True).fill(name)
        page.keyboard.press("Enter")
    app.get_by_text("labels in 'leiden_mnnet_0.5_name'").wait_for()
    click_and_wait("DEGs", "Find genes", "the ones to report")
    click_and_wait("Export", "Save .h5ad", "explored.h5ad")

    page.get_by_role("menuitem", name="Kernel", exact=True).click()
    page.get_by_text("Restart Kernel and Clear Outputs of All Cells").click()
    page.get_by_role("button", name="Confirm Kernel Restart").click()
    app.wait_for(state="detached")
    page.get_by_text("| Idle").wait_for()
    run_cell()
    app.get_by_placeholder("A file, or batches").fill("reports/explorer/explored.h5ad")
    click_and_wait("Data", "Open", "labels in 'leiden_mnnet_0.5_name'")
    app.locator(".lm-TabBar-tab", has_text="Clusters").click()
    expect(app.get_by_label("cluster 2", exact=True)).to_have_value("B")
    click_and_wait("Export", "Write HTML report", "index.html")
    open_report(page, "explored-2: mnnet")


@pytest.mark.slow
def test_quick_start_notebook_links_to_its_report(lab_url, page, tmp_path):
    shutil.copy(Path(__file__).parents[2] / "notebooks/1_quick_start.ipynb", tmp_path / "a.ipynb")
    page.set_viewport_size({"width": 1280, "height": 6000})  # JupyterLab draws only cells in view
    open_notebook(page, lab_url.format("a.ipynb"))
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.get_by_text("Run All Cells", exact=True).click()
    open_report(page, "simulated: conditions")
