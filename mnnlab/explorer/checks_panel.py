"""The Checks tab: the advice, checks and scores of all runs, as in a report."""

from typing import Any, NamedTuple

import ipywidgets as widgets
import pandas as pd

import mnnlab
from mnnlab import InputError, show
from mnnlab.data.runs import UNCORRECTED_KEY, get_run_name
from mnnlab.explorer.panel import NO_RUN_MESSAGE, App, Panel
from mnnlab.explorer.script import ADATA, Variable, format_call, format_table
from mnnlab.explorer.state import FROM_NAMES, UNCORRECTED, State
from mnnlab.show.markup import Html, render_tag

_CIRCULAR_LABELS_WARNING = (
    "They are one run's own clusters, so the scores favour that run. To compare methods, choose "
    "other labels on Data, or none."
)


class _Evaluation(NamedTuple):
    scores: pd.DataFrame
    ranking: pd.DataFrame
    checks: dict[str, pd.DataFrame]


class ChecksPanel(Panel):
    def __init__(self, app: App) -> None:
        super().__init__(app)
        self.check = self.create_button("Check and score all runs", self._check_runs)
        self.widget = widgets.VBox([self.create_row(self.check), self.output])

    def render_contents(self, state: State) -> list[Any]:
        evaluation = state.get_cached(_get_cache_key(state))
        if evaluation is None:
            return []
        _, ranking, checks = evaluation
        warnings = {"Labels": _CIRCULAR_LABELS_WARNING} if state.label_key == FROM_NAMES else {}
        for title, result in state.runs.items():
            if not state.has_current_labels(result):
                warnings[title] = "It was given other labels than these. Press Run to repeat it."
        return [
            show.advice(ranking, checks) + show.findings(warnings),
            show.ranking(ranking),
            show.checks(checks),
            *(_render_all_findings(key, findings) for key, findings in checks.items()),
            show.metrics(ranking),
        ]

    def list_statements(self, state: State) -> list[str]:
        evaluation = state.get_cached(_get_cache_key(state))
        if evaluation is None:
            return []
        scores = Variable("scores")
        statements = [format_table(scores, evaluation.scores), "checks = {}"]
        for key in evaluation.checks:
            call = format_call("check", ADATA, key=key, label_key=state.label_column, scores=scores)
            statements.append(f"checks[{key!r}] = {call}")
        call = format_call(
            "recommend",
            ADATA,
            embeddings=[UNCORRECTED_KEY, *evaluation.checks],
            scores=scores,
            checks=Variable("checks"),
            **state.design_keys,
        )
        return [*statements, f"ranking = {call}"]

    def _check_runs(self, state: State) -> None:
        if not state.runs:
            raise InputError(NO_RUN_MESSAGE)
        state.get_or_compute(lambda: _evaluate_runs(state), _get_cache_key(state))


def _get_cache_key(state: State) -> object:
    if not state.runs:
        return None
    return "checks", list(state.runs), state.hash_column(state.label_column)


def _render_all_findings(key: str, findings: pd.DataFrame) -> Html:
    summary = render_tag("summary", f"All findings of {get_run_name(key)}")
    return render_tag("details", summary + show.all_findings(findings))


def _evaluate_runs(state: State) -> _Evaluation:
    adata = state.adata
    design_keys = state.design_keys
    results = [result for result in state.runs.values() if result.method != UNCORRECTED.method]
    keys = [UNCORRECTED_KEY, *(result.key for result in results)]
    is_supervised = any(result.run.inputs.label_key for result in results)
    held_out = is_supervised and state.label_column is not None
    scores = mnnlab.score(adata, embeddings=keys, held_out=held_out, **design_keys)
    checks = {
        key: mnnlab.check(adata, key=key, label_key=design_keys["label_key"], scores=scores)
        for key in keys[1:]  # the first run is the uncorrected baseline
    }
    ranking = mnnlab.recommend(adata, embeddings=keys, scores=scores, checks=checks, **design_keys)
    return _Evaluation(scores, ranking, checks)
