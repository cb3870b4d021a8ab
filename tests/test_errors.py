"""Errors and warnings that all public calls share."""

import inspect
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import mnnlab
from mnnlab.methods import integrate
from tests.helpers import simulate_adata

DATA_PARAMETERS = ("adata", "data", "query", "path", "result", "folders", "study")
FUNCTIONS = list(filter(inspect.isfunction, (getattr(mnnlab, name) for name in mnnlab.__all__)))


@pytest.mark.parametrize("library", [np, torch])
def test_a_failed_allocation_is_a_limit_error(monkeypatch, library):
    monkeypatch.setattr(integrate, "run_method", lambda *_: library.empty(2**55))
    with pytest.raises(mnnlab.LimitError, match=r"integrate ran out of memory.*backed=True"):
        mnnlab.integrate(simulate_adata(), batch_key="batch")


MEMORY_LIMIT_SCRIPT = """
import anndata, mnnlab, numpy, psutil
adata, process = anndata.AnnData(numpy.ones((20_000, 3000), "f4")), psutil.Process()
mnnlab.filter_cells(adata)
process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 2**27,) * 2)
mnnlab.filter_cells(adata)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
def test_running_out_under_a_real_cap_is_a_limit_error():
    process = subprocess.run(
        [sys.executable, "-c", MEMORY_LIMIT_SCRIPT], capture_output=True, text=True
    )
    assert re.search(r"LimitError: \w+ ran out of memory", process.stderr)


def test_every_call_that_takes_data_is_guarded():
    for function in FUNCTIONS:
        if next(iter(inspect.signature(function).parameters)) in DATA_PARAMETERS:
            assert hasattr(function, "__wrapped__"), function.__name__


def test_error_keeps_its_parameter_through_pickling():
    with pytest.raises(mnnlab.InputError) as raised:
        mnnlab.integrate(simulate_adata(), batch_key="absent")
    assert pickle.loads(pickle.dumps(raised.value)).parameter == "batch_key"


def test_a_warning_points_at_the_users_line():
    with pytest.warns(mnnlab.MnnlabWarning) as caught:
        mnnlab.integrate(simulate_adata(60), batch_key="batch")
    assert caught[0].filename == __file__
