"""The GPU path: its agreement with the CPU on a real GPU, and tensor placement on any machine."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

import mnnlab
from mnnlab.methods import resource_limits
from tests.fake_gpu import GPU, FakeGpu
from tests.helpers import (
    CORRECTION_METHODS,
    run_integration,
    run_template,
    simulate_adata,
    simulate_with_markers,
)

OBS_KEYS = {"batch_key": "batch", "label_key": "cell_type"}
ENTROPY_METRICS = ["batch_entropy", "type_entropy"]


@pytest.fixture
def gpu_context(monkeypatch):
    """A context manager in which "cuda" is the real GPU or, without one, a much slower fake."""
    if torch.cuda.is_available():
        return nullcontext()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda *_: None)
    monkeypatch.setattr(resource_limits, "get_free_gpu_memory", lambda _: 2**36)
    return FakeGpu()


@pytest.fixture
def gpu(gpu_context):
    with gpu_context:
        yield


def run_on_device(adata, method, device):
    """Integrate into the embedding named `device`, and check the corrected expression."""
    result = run_integration(adata, method, device=device, key_added=device)
    assert result.parameters["device"] == device
    if result.has_expression:
        assert np.isfinite(result.expression(cells=np.arange(0, adata.n_obs, 7)).X).all()


def compute_entropies(adata, embedding_key, device):
    scores = mnnlab.score(adata, embeddings=embedding_key, device=device, **OBS_KEYS)
    return scores[ENTROPY_METRICS].to_numpy()


def test_gpu_rejects_host_tensor_operand(gpu):
    gpu_tensor = torch.ones(3, device=GPU) * 2
    with pytest.raises(RuntimeError, match="two devices"):
        gpu_tensor + torch.ones(3)
    with pytest.raises(TypeError, match="numpy"):
        gpu_tensor.numpy()
    assert gpu_tensor.cpu().numpy().tolist() == [2, 2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("method", CORRECTION_METHODS)
def test_integrate_scores_alike_on_gpu_and_cpu(method, gpu_context):
    adata = simulate_adata(300, 250)
    run_on_device(adata, method, "cpu")
    expected = compute_entropies(adata, "cpu", "cpu")
    with gpu_context:
        run_on_device(adata, method, "cuda")
        actual = compute_entropies(adata, "cuda", "cuda")
    np.testing.assert_allclose(actual, expected, atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "label_source"), [("mnnet", "markers"), ("mnnet", None), ("bbknn", "label_key")]
)
def test_method_template_runs_on_gpu(method, label_source, gpu, tmp_path):
    if not mnnlab.METHODS[method].installed:
        pytest.skip(f"{method} is not installed")
    adata, markers = simulate_with_markers()
    label_values = {"label_key": "cell_type", "markers": markers}
    parameters = {label_source: label_values[label_source]} if label_source else {}
    path = tmp_path / "data.h5ad"
    adata.write_h5ad(path)
    variables, _ = run_template("method", data=path, method=method, device="cuda", **parameters)
    uncorrected_entropy, corrected_entropy = variables["scores"]["batch_entropy"]
    assert corrected_entropy > uncorrected_entropy + 0.3
    assert variables["within"]["significant"].any()
    assert mnnlab.measure_cells(variables["result"])["mixing"].mean() > 0.5


@pytest.mark.slow
def test_subsampling_with_many_batches_runs_on_gpu(gpu, monkeypatch):
    monkeypatch.setattr("mnnlab.preprocess.preprocessor.MAX_FIT_CELLS", 900)
    monkeypatch.setattr("mnnlab.tools.umap.MAX_EMBEDDED_CELLS", 500)
    monkeypatch.setattr("mnnlab.metrics.evaluate.MAX_EXACT_CELLS", 900)
    monkeypatch.setattr("mnnlab.metrics.evaluate.SAMPLE_CELLS", 400)
    adata = simulate_adata(*[170] * 12)
    result = run_integration(adata, device="cuda", sketch_size=500)
    assert "sketch" in result.notes[0]
    assert mnnlab.plot(result).axes
    scores = mnnlab.score(adata, device="cuda", **OBS_KEYS)["scib_total"]
    assert scores["X_mnnet"] > scores["X_uncorrected"] + 0.1


@pytest.mark.slow
def test_quality_scores_doublets_on_requested_device(gpu):
    adata = simulate_adata(300, 250)
    expected = mnnlab.quality(adata, batch_key="batch", doublets="mark", device="cpu")
    actual = mnnlab.quality(adata, batch_key="batch", doublets="mark", device="cuda")
    assert actual["doublet_score"].corr(expected["doublet_score"]) > 0.9
    with pytest.raises(mnnlab.InputError, match="device='tpu'"):
        mnnlab.filter_cells(adata, batch_key="batch", doublets=True, device="tpu")


def test_select_device_skips_or_rejects_gpu_with_too_little_memory(monkeypatch):
    monkeypatch.setattr(resource_limits, "resolve_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(resource_limits, "get_free_gpu_memory", lambda _: 3 * 2**30)

    def select_device_type(device_name, method_name):
        method = mnnlab.METHODS[method_name]
        device = resource_limits.select_device(
            device_name, method, method.options(), 300_000, 20_000
        )
        return device.type

    actual = [select_device_type("auto", name) for name in ("mnnet", "scanorama", "seurat")]
    assert actual == ["cuda", "cuda", "cpu"]
    with pytest.raises(mnnlab.LimitError, match=r"3\.0 GiB is free\. Use device='auto'"):
        select_device_type("cuda", "seurat")


def test_resolve_device_skips_gpu_without_kernels(monkeypatch):
    def raise_kernel_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", raise_kernel_error)
    assert resource_limits.resolve_device("auto").type == "cpu"
