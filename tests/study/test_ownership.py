"""A rerun deletes only files whose content is what mnnlab wrote."""

import json

import pytest

import mnnlab
from mnnlab.study.index import write_index
from mnnlab.study.job import Job
from mnnlab.study.output_directory import STATUS_FILE
from mnnlab.study.template import TEMPLATE_DIRECTORY, Template


@pytest.fixture
def job(tmp_path):
    directory = tmp_path / "run"
    directory.mkdir()
    template = Template.from_file(TEMPLATE_DIRECTORY / "method.ipynb")
    return Job(template, {}, {}, directory, "name", "title", "inputs", 60, tmp_path)


def publish_files(job, contents):
    draft = job.working_directory / "draft"
    draft.mkdir(exist_ok=True)
    for name, text in contents.items():
        (draft / name).write_text(text)
    job.publish_draft(draft, 1)


def read_files(job):
    paths = (
        path for path in job.directory.rglob("*") if path.is_file() and path.name != STATUS_FILE
    )
    return {path.relative_to(job.directory).as_posix(): path.read_text() for path in paths}


def test_publish_draft_replaces_unedited_files(job):
    publish_files(job, {"a.csv": "first", "b.csv": "first"})
    publish_files(job, {"a.csv": "second"})
    assert read_files(job) == {"a.csv": "second"}


@pytest.mark.parametrize("new_name", ["a.csv.gz", "other.csv"])
def test_publish_draft_keeps_every_edited_version(job, new_name):
    for edit in ("edit 1", "edit 2"):
        publish_files(job, {"a.csv.gz": "result"})
        (job.directory / "a.csv.gz").write_text(edit)
        with pytest.warns(mnnlab.MnnlabWarning, match="a.csv.gz was edited"):
            publish_files(job, {new_name: "result"})
    assert job.is_done
    assert read_files(job) == {
        new_name: "result",
        "kept/a-edited.csv.gz": "edit 1",
        "kept/a-edited-2.csv.gz": "edit 2",
    }


def test_publish_draft_keeps_files_without_a_recorded_digest(job):
    (job.directory / "a.csv").write_text("perhaps edited")
    status = {"format_version": 3, "reason": None, "files": ["a.csv"]}
    (job.directory / STATUS_FILE).write_text(json.dumps(status))
    publish_files(job, {"a.csv": "result"})
    assert read_files(job) == {"a.csv": "result", "kept/a-earlier.csv": "perhaps edited"}


def test_failed_notebook_is_deleted_only_if_unedited(job):
    job.record_failure("an error", "notebook 1")
    job.record_failure("an error", "notebook 2")
    job.failed_notebook_path.write_text("debugged")
    with pytest.warns(mnnlab.MnnlabWarning, match="report.ipynb was edited"):
        job.clear_failure()
    assert read_files(job) == {"kept/report-edited.ipynb": "debugged"}


def test_edited_index_is_kept_and_linked(tmp_path):
    write_index(tmp_path, [])
    index = write_index(tmp_path, [])
    assert not (tmp_path / "kept").exists()
    edited = index.read_text() + "my notes"
    index.write_text(edited)
    with pytest.warns(mnnlab.MnnlabWarning, match="index.html was edited"):
        write_index(tmp_path, [])
    assert (tmp_path / "kept/index-edited.html").read_text() == edited
    assert 'href="kept/index-edited.html"' in index.read_text()
