"""Run every job of a study that is not already done."""

from contextlib import ExitStack
from pathlib import Path

from mnnlab.errors import ReportError
from mnnlab.io.temporary_files import remove_orphaned_files
from mnnlab.study.executors import open_executor
from mnnlab.study.index import write_index
from mnnlab.study.job import Job
from mnnlab.study.launcher import Launcher
from mnnlab.study.lock import lock_output_directory
from mnnlab.study.output_directory import create_output_directory, remove_staging_files
from mnnlab.study.plan import Plan, compute_content_digest, list_input_paths, plan_dataset
from mnnlab.study.resume import resume_dataset
from mnnlab.study.study import Study


def run_study(study: Study, scheduler: str | None, launcher: Launcher | None) -> Path:
    """Run `study` with `launcher`, or else on `scheduler`, and return the path of the index.

    If a job fails, `ReportError` is raised after the other jobs have finished.
    """
    create_output_directory(study.output_directory)
    with (
        lock_output_directory(study.output_directory),
        open_executor(scheduler, launcher) as executor,
        ExitStack() as cleanup,
    ):
        remove_staging_files(study.output_directory)
        remove_orphaned_files()
        input_paths = _list_unique_input_paths(study)
        digests = executor.map_items(compute_content_digest, input_paths)
        content_digests = dict(zip(input_paths, digests, strict=True))
        plans = []
        for dataset in study.datasets:
            plan = plan_dataset(resume_dataset(dataset), study, content_digests)
            cleanup.callback(plan.remove_temporary_directories)
            plans.append(plan)

        # No visible file changes until every data set has been validated.
        pending_plans = [plan for plan in plans if not plan.is_done]
        for plan in pending_plans:
            plan.fetch_gene_sets()
        sizes = executor.map_items(Plan.prepare_input, pending_plans)
        bytes_per_job = max(map(Plan.estimate_memory, pending_plans, sizes, strict=True), default=1)
        try:
            report_jobs = [job for plan in plans for job in plan.jobs]
            executor.run_jobs(_prepare_pending_jobs(report_jobs), bytes_per_job)
            comparison_jobs = [plan.make_comparison_job() for plan in plans if plan.is_comparable]
            executor.run_jobs(_prepare_pending_jobs(comparison_jobs), bytes_per_job)
        finally:
            for plan in plans:
                plan.mark_as_latest()
            index_path = write_index(study.output_directory, [plan.directory for plan in plans])

    messages = [_format_failure(job) for job in report_jobs + comparison_jobs if job.failure_reason]
    if messages:
        raise ReportError("\n".join([*messages, f"The other results are in {index_path}"]))
    return index_path


def _list_unique_input_paths(study: Study) -> list[Path]:
    paths = (path for dataset in study.datasets for path in list_input_paths(dataset))
    return list(dict.fromkeys(paths))


def _prepare_pending_jobs(jobs: list[Job]) -> list[Job]:
    """Clear the earlier failures of `jobs`, and return those that are not done."""
    for job in jobs:
        job.clear_failure()
    return [job for job in jobs if not job.is_done]


def _format_failure(job: Job) -> str:
    message = f"The report {job.title} failed. {job.failure_reason}"
    notebook_path = job.failed_notebook_path
    if notebook_path and notebook_path.exists():
        message += f"\n  Partially executed notebook: {notebook_path}"
    return message
