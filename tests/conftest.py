import os
import shutil
import threading
from collections import defaultdict
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from statistics import fmean
from unittest.mock import Mock, patch

import numba
import numpy as np
import pytest

from mnnlab.study import launcher
from tests.notebook_expectations import attach_expectations

# scanpy, umap-learn and bbknn would compile for minutes in each process, whereas their Python code
# takes a second on the tests' data. mnnlab has no numba code. Subprocesses inherit the variable.
os.environ["NUMBA_DISABLE_JIT"] = "1"
numba.core.config.reload_config()  # a pytest plugin has imported numba already


def is_slow(item):
    return item.path.suffix == ".ipynb" or item.get_closest_marker("slow") is not None


def pytest_collection_modifyitems(items):
    """Put the files of fast tests last, so that the workers of xdist finish together."""
    slow_flags = defaultdict(list)
    for item in items:
        slow_flags[item.path].append(is_slow(item))
    slow_fractions = {path: fmean(flags) for path, flags in slow_flags.items()}
    items.sort(key=lambda item: -slow_fractions[item.path])
    attach_expectations(items)


@pytest.fixture(scope="session", autouse=True)
def kernel_servers():
    """A study's server imports for seconds, so those of one environment share it."""
    start_server = launcher.start_server
    servers = {}

    def get_shared_server(environment):
        key = frozenset(item for item in environment.items() if item[0] != "PYTEST_CURRENT_TEST")
        if key not in servers or servers[key].poll() is not None:
            servers[key] = start_server(environment)
        return Mock(stdin=servers[key].stdin, stdout=servers[key].stdout)

    with patch.object(launcher, "start_server", get_shared_server):
        yield
    for server in servers.values():
        server.kill()
        server.communicate()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A local web server: (its folder, its address, the paths requested), with an empty cache."""
    monkeypatch.setenv("MNNLAB_CACHE", str(tmp_path / "cache"))
    (served_directory := tmp_path / "served").mkdir()
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(Handler, directory=served_directory)
    ) as http_server:
        threading.Thread(target=http_server.serve_forever, daemon=True).start()
        yield served_directory, f"http://127.0.0.1:{http_server.server_port}", requests
        http_server.shutdown()


@pytest.fixture
def page():
    """A page of headless Chromium, found through CHROMIUM or on the PATH."""
    names = (os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome")
    executable = next(filter(None, map(shutil.which, names)), None)
    if executable is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        arguments = [
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-quic",
        ]
        browser = playwright.chromium.launch(executable_path=executable, args=arguments)
        yield browser.new_page(viewport={"width": 1400, "height": 1100})
        browser.close()
