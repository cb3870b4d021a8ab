"""Failed reports, timeouts, killed processes and reruns."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import nbformat
import psutil
import pytest

import mnnlab
from mnnlab.cli import main
from mnnlab.io.temporary_files import get_process_directory
from mnnlab.study import plan
from mnnlab.study.output_directory import DRAFT_DIRECTORY, SHARED_DIRECTORY
from mnnlab.study.study import build_study
from tests.helpers import simulate_adata

REPORT_ARGUMENTS = ["report", "data.h5ad", "--batch-key", "batch", "--out", "out", "--no-trials"]
# Saves what the index and the comparison read, without the figures that dominate a report's time.
SAVE_RUN_CELL = """
import mnnlab

adata = mnnlab.filter_cells(mnnlab.read(data), **qc) if qc else mnnlab.read(data)
mnnlab.integrate(adata, batch_key=batch_key, method="uncorrected")
result = mnnlab.integrate(adata, batch_key=batch_key, method=method)
scores = mnnlab.score(adata, batch_key=batch_key)
checks = mnnlab.check(result, trials=False, scores=scores)
mnnlab.save_run(result, out, scores=scores, checks=checks)
ranking = mnnlab.recommend(adata, batch_key=batch_key, scores=scores, checks={result.key: checks})
mnnlab.save_ranking(ranking, out)
"""
BLOCK_ONCE_CELL = """
import os, pathlib, time

if not os.path.exists("kernel.pid"):
    pathlib.Path("kernel.tmp").write_text(str(os.getpid()))
    os.rename("kernel.tmp", "kernel.pid")
    time.sleep(120)
"""


@pytest.fixture(autouse=True)
def data_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    simulate_adata(90, 70, 60).write_h5ad("data.h5ad")


@pytest.fixture(scope="module")
def temporary_root(tmp_path_factory):
    """One value of TMPDIR for all tests, because each new environment starts a fork server."""
    return tmp_path_factory.mktemp("temporary")


def read_failure_reasons():
    paths = Path("out/data").glob("*/status.json")
    return {path.parent.name: json.loads(path.read_text())["reason"] for path in paths}


def plan_first_dataset(config):
    study = build_study({"data": "data.h5ad", "batch_key": "batch"} | config, Path.cwd())
    dataset = study.datasets[0]
    digests = {path: plan.compute_content_digest(path) for path in plan.list_input_paths(dataset)}
    return plan.plan_dataset(dataset, study, digests)


def write_template(*sources):
    """Write a template with the usual parameters and cells of `sources`, and return its command."""
    Path("custom.ipynb").unlink(missing_ok=True)
    notebook = nbformat.read(mnnlab.copy_template("method", "custom.ipynb"), as_version=4)
    notebook.cells[1:] = map(nbformat.v4.new_code_cell, sources)
    nbformat.write(notebook, "custom.ipynb")
    return [*REPORT_ARGUMENTS, "--template", "custom.ipynb"]


def start_command(arguments):
    return subprocess.Popen([sys.executable, "-m", "mnnlab", *arguments], stderr=subprocess.DEVNULL)


def wait_for_kernel(pids, timeout=90):
    """Wait until one of `pids` has a kernel as a descendant, and return that process ID."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        for pid in pids:
            for child in psutil.Process(pid).children(recursive=True):
                with suppress(psutil.Error):
                    is_fork = child.cmdline() == child.parent().cmdline()
                    if is_fork or "ipykernel_launcher" in child.cmdline():
                        return pid
        time.sleep(0.05)
    pytest.fail("no kernel started")


@pytest.mark.slow
def test_report_lists_a_failed_method_and_finishes_the_others(capsys):
    adata = simulate_adata()
    adata.obs["cell_type"] = adata.obs["batch"]
    adata.write_h5ad("data.h5ad")
    assert main([*REPORT_ARGUMENTS, "--label-key", "cell_type", "--methods", "ismnn,mnnet"]) == 1
    message = capsys.readouterr().err
    assert "data: ismnn failed. No label" in message
    assert "Traceback" not in message
    for page in ("out/index.html", "out/data/comparison.html"):
        assert "occurs in two batches" in Path(page).read_text()
    assert Path("out/data/mnnet/report.html").exists()
    assert not Path("out/data/ismnn/report.html").exists()
    failed_notebook = nbformat.read("out/data/ismnn/report.ipynb", as_version=4)
    outputs = [output for cell in failed_notebook.cells for output in cell.get("outputs", [])]
    assert [output.ename for output in outputs if "ename" in output] == ["InputError"]
    assert str(Path(mnnlab.__file__).parent) not in json.dumps(failed_notebook)


@pytest.mark.slow
def test_failed_rerun_preserves_the_finished_report():
    def read_outputs():
        return {path.name: path.read_bytes() for path in Path("out/data/mnnet").glob("[!s]*.*")}

    arguments = write_template(SAVE_RUN_CELL)
    assert main(arguments) == 0
    expected = read_outputs()
    assert "integrated.h5ad" in expected
    assert main([*arguments, "--min-genes", "20000"]) == 1
    assert read_outputs().items() >= expected.items()
    index = Path("out/index.html").read_text()
    assert "No cell is left" in index
    assert "mnnet/report.html" in index.split("Earlier runs")[1]
    assert main(arguments) == 0
    assert read_outputs() == expected
    assert "failed" not in Path("out/index.html").read_text()


@pytest.mark.slow
def test_invalid_command_changes_nothing_and_index_separates_earlier_runs(capsys):
    def read_tree():
        return {path: path.is_file() and path.read_bytes() for path in Path("out").rglob("*")}

    arguments = write_template(SAVE_RUN_CELL)
    assert main([*arguments, "--methods", "mnnet,seurat"]) == 0
    expected = read_tree()
    Path("ids.gmt").write_text("\t".join(["a set", "", *(f"ENSG{n}" for n in range(9))]))
    for invalid_option in (["--batch-key", "nope"], ["--gene-sets", "ids.gmt"]):
        assert main([*arguments, *invalid_option, "--methods", "mnncorrect"]) == 2
        assert read_tree() == expected
    assert "kind of gene name" in capsys.readouterr().err

    assert main([*arguments, "--min-counts", "1500"]) == 0
    latest, earlier = Path("out/index.html").read_text().split("Earlier runs")
    assert "Use mnnet" in latest
    assert "seurat" not in latest
    assert "method = &#x27;seurat" in earlier
    assert "earlier comparison" in earlier


@pytest.mark.slow
def test_report_fails_on_timeout():
    with pytest.raises(mnnlab.ReportError, match="longer than the timeout"):
        mnnlab.report("data.h5ad", batch_key="batch", out="out", timeout=0.5)
    assert Path("out/data/mnnet/report.ipynb").exists()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["kernel", "command"])
def test_killed_run_is_unfinished_and_rerun_completes_it(target, temporary_root, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(temporary_root))
    monkeypatch.setattr("tempfile.tempdir", str(temporary_root))
    arguments = write_template(SAVE_RUN_CELL, BLOCK_ONCE_CELL)
    command = start_command(arguments)
    while not Path("kernel.pid").exists() and command.poll() is None:
        time.sleep(0.02)
    kernel = psutil.Process(int(Path("kernel.pid").read_text()))
    (kernel if target == "kernel" else command).kill()
    assert command.wait() != 0
    with suppress(psutil.NoSuchProcess):
        kernel.kill()
    assert not Path("out/data/mnnet/report.html").exists()
    assert all("died" in reason for reason in read_failure_reasons().values())
    assert main(arguments) == 0
    assert read_failure_reasons()["mnnet"] is None
    assert not list(Path("out").rglob("*.mnnlab-partial"))
    assert not list(temporary_root.glob("*.json"))
    assert list(temporary_root.glob(".*")) == [get_process_directory()]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["import sys; sys.exit()", "raise SystemExit(0)"])
def test_report_fails_if_template_exits_early(source, capsys):
    assert main(write_template(source, "print('the results')")) == 1
    assert "exited before its end" in capsys.readouterr().err
    assert not Path("out/data/mnnet/report.html").exists()


@pytest.mark.slow
def test_rerun_preserves_user_files(capsys):
    directory = Path("out/data/mnnet")
    writing_cell = "open(out + '/extra.csv', 'w').write('output');"
    assert main(write_template("1 / 0")) == 1
    assert main(write_template("print('first')")) == 0
    for name in ("extra.csv", "report-failed.ipynb"):
        (directory / name).write_text("user data")
    assert main(write_template("1 / 0")) == 1
    assert "report-failed-2.ipynb" in capsys.readouterr().err
    assert main(write_template(writing_cell)) == 1
    assert "has 'extra.csv', which mnnlab did not write" in capsys.readouterr().err
    assert "first" in (directory / "report.html").read_text()
    assert (directory / "extra.csv").read_text() == "user data"

    (directory / "extra.csv").unlink()
    assert main(write_template(writing_cell)) == 0
    assert (directory / "extra.csv").read_text() == "output"
    assert [path.read_text() for path in directory.glob("*failed*")] == ["user data"]


@pytest.mark.slow
def test_run_study_removes_staging_files_of_other_reports():
    assert main([*write_template("1"), "--name", "other"]) == 0
    directories = [Path("out/other", SHARED_DIRECTORY), Path("out/other/mnnet", DRAFT_DIRECTORY)]
    for directory in directories:
        directory.mkdir()
        (directory / "data.h5ad").touch()
    assert main(write_template("1")) == 0
    assert not any(map(Path.exists, directories))


@pytest.mark.slow
@pytest.mark.skipif(not psutil.LINUX, reason="kernels are forked only on Linux")
@pytest.mark.parametrize("has_thread", [False, True])
def test_launcher_forks_only_from_a_process_without_threads(has_thread, monkeypatch, capfd):
    if has_thread:
        Path("sitecustomize.py").write_text(
            "import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()"
        )
        monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=os.pathsep)
    assert main(write_template("import psutil; print(psutil.Process().cmdline())")) == 0
    page = Path("out/data/mnnet/report.html").read_text()
    assert ("mnnlab.study.launcher" in page) != has_thread
    assert "Warning" not in page + capfd.readouterr().err


def test_job_is_stale_when_data_parameters_or_version_change(tmp_path, monkeypatch):
    def plan_job(**settings):
        return plan_first_dataset(settings).jobs[0]

    plan_job().publish_draft(tmp_path / "empty", 1)
    assert plan_job().is_done
    assert plan_job(timeout=5).is_done
    assert not plan_job(rng=1).is_done
    with monkeypatch.context() as patch:
        patch.setattr(plan, "__version__", "99")
        assert not plan_job().is_done
    simulate_adata().write_h5ad("data.h5ad")
    assert not plan_job().is_done


def test_plan_dataset_avoids_directory_name_collisions():
    Path("other").mkdir()
    simulate_adata().write_h5ad("other/data.h5ad")
    Path("reports/data").mkdir(parents=True)
    Path("reports/data/notes.txt").touch()
    plans = [plan_first_dataset({"data": path}) for path in ("data.h5ad", "other/data.h5ad")]
    assert len({dataset_plan.directory.name for dataset_plan in plans} - {"data"}) == 2


@pytest.mark.slow
def test_dask_executor_recovers_from_a_killed_worker():
    from distributed import LocalCluster

    methods = ["mnnet", "mnncorrect"]
    arguments = [*write_template(SAVE_RUN_CELL), "--methods", ",".join(methods)]
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, **options) as cluster:
        command = start_command([*arguments, "--scheduler", cluster.scheduler_address])
        worker_pid = wait_for_kernel([worker.pid for worker in cluster.workers.values()])
        psutil.Process(worker_pid).kill()
        assert command.wait(timeout=240) == 0
    assert read_failure_reasons() == dict.fromkeys(methods)
    assert Path("out/data/comparison.html").exists()
