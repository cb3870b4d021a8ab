"""A methods paragraph, generated from the history of an analysis."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
from anndata import AnnData

from mnnlab.annotation.markers import convert_to_dict
from mnnlab.data.history import Step, load_steps
from mnnlab.data.redaction import strip_directories
from mnnlab.data.runs import RunRecord, get_run_name
from mnnlab.data.text import to_key_list
from mnnlab.errors import InputError
from mnnlab.methods.run_summary import summarize_run
from mnnlab.show.markup import Html, concatenate_html, render_tag, text
from mnnlab.show.steps import DESCRIBERS
from mnnlab.show.steps.references import (
    References,
    format_settings,
    join_phrases,
)
from mnnlab.version import __version__

_SENTENCE_END = re.compile(r"(?<=\.) ")


def provenance(*results: Any, **settings: Any) -> Html:
    """Render a methods paragraph from the history of an analysis, for use in a paper.

    The paragraph describes each step in `mnnlab.get_history` whose output has not been replaced,
    and the call that produced each table.

    Parameters
    ----------
    *results
        First an AnnData, or the `Result` of each of its runs to describe. Then any tables that
        mnnlab returned, such as those of `quality`, `score`, `find_markers`, `compare_conditions`
        and `compare_composition`. `None` and other tables are skipped.
    **settings
        Further settings to list after the paragraph.

    Returns
    -------
    The paragraph, its numbered references, and a list of parameters and package versions.

    Raises
    ------
    InputError
        If there is neither an AnnData nor a `Result`.

    Examples
    --------
    >>> markers = mnnlab.find_markers(adata, group_key="leiden", batch_key="batch")
    >>> mnnlab.show.provenance(adata, markers)
    """
    tables = [item for item in results if isinstance(item, pd.DataFrame | pd.Series)]
    sources = [
        item
        for item in results
        if item is not None and not isinstance(item, pd.DataFrame | pd.Series)
    ]
    if not sources:
        raise InputError("provenance needs an AnnData or a Result as its first argument.")
    if isinstance(sources[0], AnnData):
        adata = sources[0]
        runs = list(RunRecord.load_all(adata).values())
    else:
        adata = sources[0].adata
        runs = [result.run for result in sources]

    history = _complete_history(load_steps(adata), runs)
    steps = _add_table_steps(_select_current_steps(history, runs), tables)
    references = References()
    sentences = [_describe_software(steps), *_iter_sentences(steps, references)]
    sentences += _describe_untracked_changes(history, adata.n_obs)

    details = {get_run_name(run.key): format_settings(run.parameters) for run in runs}
    if isinstance(settings.get("markers"), pd.DataFrame):
        settings["markers"] = convert_to_dict(settings["markers"])
    details["Settings"] = format_settings(strip_directories(settings))
    details["Versions"] = ", ".join(_list_versions(steps))
    items = [
        render_tag("li", render_tag("b", f"{name}. ") + value)
        for name, value in details.items()
        if value
    ]
    return (
        text(" ".join(sentences))
        + render_tag("ol", concatenate_html(render_tag("li", item) for item in references))
        + text("To repeat it:")
        + render_tag("ul", concatenate_html(items))
    )


def _complete_history(history: list[Step], runs: Sequence[RunRecord]) -> list[Step]:
    """Add a step for each run that the history lacks, as in a file of formats 1 to 4."""
    recorded_ids = {step.details.get("run_id") for step in history}
    missing_steps = [
        Step(
            "integrate",
            run.parameters | {"key_added": run.key},
            summarize_run(run),
            {"mnnlab": run.version},
        )
        for run in runs
        if run.fit.id is None or run.fit.id not in recorded_ids
    ]
    last_run_index = max(
        (index for index, step in enumerate(history) if step.name == "integrate"), default=-1
    )
    return [*history[: last_run_index + 1], *missing_steps, *history[last_run_index + 1 :]]


def _select_current_steps(history: list[Step], runs: Sequence[RunRecord]) -> list[Step]:
    """Drop the steps of other runs, and those whose output a later step replaced.

    A step before a filter is kept, since its output may have decided which cells were removed.
    """
    run_ids = {run.fit.id for run in runs}
    other_keys = {step.arguments["key_added"] for step in history if step.name == "integrate"}
    other_keys -= {run.key for run in runs}
    current_steps = []
    replaced_outputs: set[tuple[str, str]] = set()
    final_n_cells = history[-1].cells_after if history else None
    for step in reversed(history):
        is_before_filter = step.cells_after not in (None, final_n_cells)
        keys = to_key_list(step.arguments.get("key"))
        is_current = not keys or not other_keys.issuperset(keys)
        if step.name == "integrate":
            is_current = step.details.get("run_id") in run_ids
        elif step.name == "rename_clusters":
            is_current = ("cluster", step.arguments["cluster_key"]) not in replaced_outputs
        elif step.name in ("cluster", "annotate") and not step.arguments.get("within"):
            output = (step.name, step.arguments["key_added"])
            is_current &= output not in replaced_outputs
            replaced_outputs.add(output)
        if is_current or is_before_filter:
            current_steps.append(step)
    return current_steps[::-1]


def _add_table_steps(steps: list[Step], tables: Sequence[pd.DataFrame | pd.Series]) -> list[Step]:
    """Insert each filter's QC step before it, and add the steps that produced `tables`."""
    all_steps = []
    for step in steps:
        if step.name == "filter_cells":
            all_steps += [Step(**record) for record in step.details["quality"]["steps"]]
        all_steps.append(step)
    for step in (step for table in tables for step in load_steps(table)):
        if step in all_steps:
            continue
        precedes_integration = step.name in ("quality", "harmonise_labels")
        run_indices = [index for index, item in enumerate(all_steps) if item.name == "integrate"]
        index = run_indices[0] if precedes_integration and run_indices else len(all_steps)
        all_steps.insert(index, step)
    return all_steps


def _iter_sentences(steps: Sequence[Step], references: References) -> Iterator[str]:
    """Yield each distinct sentence once, since runs share their preprocessing."""
    described = set()
    for step in steps:
        for sentence in _SENTENCE_END.split(DESCRIBERS[step.name](step, references)):
            if sentence and (sentence, step.cells_after) not in described:
                described.add((sentence, step.cells_after))
                yield sentence


def _describe_untracked_changes(history: Sequence[Step], n_cells: int) -> list[str]:
    """Describe each change of the cell count that no recorded step made."""
    steps = [step for step in history if step.cells_after is not None]
    next_counts = [*(step.cells_before for step in steps[1:]), n_cells]
    return [
        f"After the step {step.name}, steps outside mnnlab changed the number of cells from "
        f"{step.cells_after:,} to {next_count:,}."
        for step, next_count in zip(steps, next_counts, strict=False)
        if next_count not in (None, step.cells_after)
    ]


def _describe_software(steps: Sequence[Step]) -> str:
    versions = dict.fromkeys(step.versions["mnnlab"] for step in steps) or [__version__]
    sentence = f"The data were analysed with mnnlab {join_phrases(versions)}"
    if steps and steps[0].cells_before is not None:
        sentence += f", starting from {steps[0].cells_before:,} cells"
    return f"{sentence}."


def _list_versions(steps: Sequence[Step]) -> list[str]:
    entries = (f"{name} {number}" for step in steps for name, number in step.versions.items())
    return list(dict.fromkeys(entries))
