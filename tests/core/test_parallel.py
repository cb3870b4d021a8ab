import threading

import pytest
import torch

import mnnlab
from mnnlab.core.parallel import map_parallel, map_with_progress
from mnnlab.core.progress import track_progress
from tests.helpers import run_integration, simulate_adata


@pytest.fixture(autouse=True)
def four_threads():
    original_count = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(original_count)


def test_map_parallel_divides_threads_and_keeps_order_when_nested():
    barrier = threading.Barrier(4, timeout=30)

    def run_inner_task(index):
        barrier.wait()
        return index, torch.get_num_threads()

    def run_outer_task(start):
        return list(map_parallel(run_inner_task, [start, start + 1]))

    actual = list(map_parallel(run_outer_task, [0, 2]))
    assert actual == [[(0, 1), (1, 1)], [(2, 1), (3, 1)]]


def test_map_parallel_preserves_thread_count_of_caller_and_new_threads():
    list(map_parallel(abs, range(9)))
    new_thread_counts = []
    thread = threading.Thread(target=lambda: new_thread_counts.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert torch.get_num_threads() == 4
    assert new_thread_counts == [4]


def test_listening_cancels_work_in_worker_threads():
    def cancel_inner_loop(description, *_):
        if description == "Inner":
            raise InterruptedError

    with mnnlab.listening(cancel_inner_loop), pytest.raises(InterruptedError):
        list(map_with_progress(lambda _: list(track_progress("ab", "Inner")), range(4), "Outer"))


@pytest.mark.slow
def test_score_and_umap_are_consistent_across_thread_counts():
    adata = simulate_adata(700, 700, 700)
    run_integration(adata, "uncorrected")
    totals = {}
    for n_threads in (4, 1):
        torch.set_num_threads(n_threads)
        run_integration(adata)
        scores = mnnlab.score(adata, batch_key="batch", label_key="cell_type")
        totals[n_threads] = scores["scib_total"]
    assert (totals[4] - totals[1]).abs().max() < 0.01

    torch.set_num_threads(2)
    mnnlab.umap(adata, key=["X_uncorrected", "X_mnnet"])
    assert (adata.obsm["X_umap"] == adata.obsm["X_umap_of_mnnet"]).all()
    assert (adata.obsm["X_umap"] != adata.obsm["X_umap_of_uncorrected"]).any()
