"""One notebook execution, from its parameters to its page. It is idempotent and interruptible."""

import shutil
import time
from dataclasses import dataclass
from os.path import lexists
from pathlib import Path
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from mnnlab.errors import format_names
from mnnlab.io.atomic import write_text
from mnnlab.io.paths import find_unused_path
from mnnlab.io.temporary_files import remove_all_temporary_files
from mnnlab.show.markup import render_link, render_tag
from mnnlab.show.steps.references import format_settings
from mnnlab.study.launcher import Launcher
from mnnlab.study.output_directory import (
    DRAFT_DIRECTORY,
    INDEX_FILE,
    STATUS_FILE,
    get_failure_reason,
    read_record,
    write_record,
)
from mnnlab.study.ownership import compute_file_digest, move_aside_if_modified
from mnnlab.study.page import Section, load_exporter, render_sections, summarize_page, write_page
from mnnlab.study.redaction import redact_notebook, redact_paths
from mnnlab.study.run_reader import has_saved_run
from mnnlab.study.template import Template
from mnnlab.version import __version__

if TYPE_CHECKING:
    from nbformat import NotebookNode

VIEWER_FILE = "viewer.html"
_INTERRUPTED = "It was interrupted."


@dataclass(frozen=True)
class Job:
    """A template with its parameters, and the state of its output directory."""

    template: Template
    parameters: dict[str, Any]
    redacted_parameters: dict[str, Any]
    """The parameters without local directories, as the saved notebook shows them."""
    directory: Path
    name: str
    title: str
    input_digest: str
    """A digest of everything that the result depends on."""
    timeout: float
    working_directory: Path
    setup_code: str = ""
    """Code that the kernel executes before the first cell. It is not in the notebook."""
    has_shared_viewer: bool = False
    """Whether the comparison of the data set writes the viewer instead of this job."""

    @property
    def status(self) -> dict[str, Any]:
        return read_record(self.directory / STATUS_FILE)

    @property
    def is_done(self) -> bool:
        status = self.status
        if status.get("inputs") != self.input_digest or status["reason"] is not None:
            return False
        return all((self.directory / name).exists() for name in status["files"])

    @property
    def failure_reason(self) -> str | None:
        return get_failure_reason(self.status)

    @property
    def is_comparison(self) -> bool:
        return self.template.role == "comparison"

    @property
    def file_stem(self) -> str:
        return "comparison" if self.is_comparison else "report"

    @property
    def failed_notebook_path(self) -> Path | None:
        """The partially executed notebook of the last failure."""
        status = self.status
        name = status.get("notebook")
        # Records of formats 1 and 2 may lack the key.
        if "notebook" not in status and self.failure_reason:
            suffix = "-failed" if "rerun_failed" in status else ""
            name = f"{self.file_stem}{suffix}.ipynb"
        return self.directory / Path(name).name if name else None

    @property
    def _digests(self) -> dict[str, str]:
        return self.status.get("digests", {})

    def record_failure(self, reason: str, notebook_json: str | None = None) -> None:
        """Record `reason` and save `notebook_json`. An earlier finished report is kept."""
        self.clear_failure()
        status = self.status
        reason = redact_paths(reason)
        has_finished_report = "reason" in status and status["reason"] is None
        if has_finished_report:
            self._update_status(rerun_failed=reason)
            path = find_unused_path(self.directory / f"{self.file_stem}-failed.ipynb")
        else:
            self._write_status(reason, self._list_output_files(), self._digests, seconds=0)
            path = find_unused_path(self.directory / f"{self.file_stem}.ipynb")
        self._update_status(notebook=path.name if notebook_json else None)
        if notebook_json:
            write_text(path, notebook_json)
            self._update_status(digests=self._digests | {path.name: compute_file_digest(path)})

    def clear_failure(self) -> None:
        """Remove the failed notebook, and the record of a failed rerun."""
        if path := self.failed_notebook_path:
            move_aside_if_modified(self.directory, path.name, self._digests)
            path.unlink(missing_ok=True)
        if self.failure_reason:
            status = self.status
            status.pop("rerun_failed", None)
            write_record(self.directory / STATUS_FILE, status | {"notebook": None})

    def publish_draft(self, draft_directory: Path, seconds: float, **index_fields: Any) -> None:
        """Replace the previous outputs by the files in `draft_directory`.

        The status is "interrupted" until every file has moved. `index_fields` are stored in it.
        """
        draft_paths = (path for path in draft_directory.rglob("*") if path.is_file())
        new_files = sorted(path.relative_to(draft_directory).as_posix() for path in draft_paths)
        self.clear_failure()
        old_files = self._list_output_files()
        conflicts = [
            name for name in new_files if name not in old_files and lexists(self.directory / name)
        ]
        if conflicts:
            self.record_failure(
                f"Its directory has {format_names(conflicts)}, which mnnlab did not write and will "
                "not replace. Move or rename that, and run again."
            )
            return
        old_digests = self._digests
        new_digests = {name: compute_file_digest(draft_directory / name) for name in new_files}
        self._write_status(_INTERRUPTED, old_files, old_digests, seconds)
        for name in old_files:
            move_aside_if_modified(self.directory, name, old_digests)
            (self.directory / name).unlink(missing_ok=True)
        self._write_status(_INTERRUPTED, new_files, new_digests, seconds)
        for name in new_files:
            (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
            (draft_directory / name).replace(self.directory / name)
        self._write_status(None, new_files, new_digests, seconds, **index_fields)

    def _list_output_files(self) -> list[str]:
        """List the recorded outputs, except paths that point outside the job's directory."""
        names = self.status.get("files", [])
        return [name for name in names if ".." not in Path(name).parts and not Path(name).anchor]

    def _update_status(self, **fields: object) -> None:
        write_record(self.directory / STATUS_FILE, self.status | fields)

    def _write_status(
        self,
        reason: str | None,
        files: list[str],
        digests: dict[str, str],
        seconds: float,
        **index_fields: Any,
    ) -> None:
        status = {
            "name": self.name,
            "title": self.title,
            "inputs": self.input_digest,
            "reason": reason,
            "notebook": None,
            "settings": format_settings(self.redacted_parameters),
            "seconds": round(seconds, 1),
            "files": files,
            "digests": digests,
            **index_fields,
        }
        write_record(self.directory / STATUS_FILE, status)


def run_job(job: Job, launcher: Launcher, is_only_job: bool = False) -> None:
    """Execute `job` in a draft directory, then publish its outputs or record its failure.

    `is_only_job` tells that this process serves no other kernel, and has time to render figures.
    """
    import nbformat

    load_exporter()  # now, while the fork server is still importing
    # A custom cell may put objects in a figure that cannot be pickled.
    renders_figures = is_only_job and job.template.is_builtin
    start_time = time.perf_counter()
    draft_directory = job.directory / DRAFT_DIRECTORY
    remove_all_temporary_files(job.directory)
    shutil.rmtree(draft_directory, ignore_errors=True)
    draft_directory.mkdir()
    try:
        notebook, failure_reason = _execute_and_redact(
            job, draft_directory, launcher, renders_figures
        )
        if failure_reason is not None:
            job.record_failure(failure_reason, nbformat.writes(notebook))
            return
        write_text(draft_directory / f"{job.file_stem}.ipynb", nbformat.writes(notebook))
        sections = render_sections(notebook)
        _write_report_page(job, draft_directory, sections)
        is_ranked = job.is_comparison or has_saved_run(draft_directory)
        index_fields = summarize_page(sections, is_ranked)
        job.publish_draft(draft_directory, time.perf_counter() - start_time, **index_fields)
    finally:
        shutil.rmtree(draft_directory, ignore_errors=True)


def _execute_and_redact(
    job: Job, draft_directory: Path, launcher: Launcher, renders_figures: bool
) -> tuple[NotebookNode, str | None]:
    """Return the executed notebook without local directories, and the reason if it failed."""
    from mnnlab.study.kernel import execute_template

    parameters = job.parameters | job.template.filter_parameters({"out": str(draft_directory)})
    working_directory = job.working_directory
    if not working_directory.is_dir():  # it may not exist on a Dask worker
        working_directory = draft_directory
    notebook, failure_reason = execute_template(
        job.template,
        parameters,
        working_directory,
        job.timeout,
        job.setup_code,
        launcher,
        renders_figures,
    )
    private_directories = [draft_directory, working_directory, Path.home()]
    for value in parameters.values():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, str) and Path(item).is_absolute():
                private_directories.append(Path(item).parent)
    redact_notebook(notebook, job.redacted_parameters, private_directories)
    return notebook, failure_reason


def _write_report_page(job: Job, draft_directory: Path, sections: list[Section]) -> None:
    subtitle = f"mnnlab {__version__} · {time.strftime('%Y-%m-%d')}"
    links = {"← All reports": f"../{INDEX_FILE}" if job.is_comparison else f"../../{INDEX_FILE}"}
    for path in sorted(draft_directory.iterdir()):
        if path.is_file() and path.suffix != ".json":
            links[path.name] = path.name
    if job.has_shared_viewer or VIEWER_FILE in links:
        links.setdefault(VIEWER_FILE, f"../{VIEWER_FILE}")
        link = render_link("Look up any gene or cell in the viewer →", links[VIEWER_FILE])
        sections = [Section(Markup(), Markup(render_tag("p", link))), *sections]
    write_page(draft_directory / f"{job.file_stem}.html", job.title, subtitle, sections, links)
