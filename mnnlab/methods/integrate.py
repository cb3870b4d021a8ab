"""The entry point of every integration method: validate, run and store."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from anndata import AnnData

from mnnlab.core.digest import compute_digest
from mnnlab.core.sampling import resolve_seed
from mnnlab.data.anndata_utils import NOTES_KEY, suppress_anndata_warnings
from mnnlab.data.expression import Expression
from mnnlab.data.features import get_gene_identifiers
from mnnlab.data.fingerprint import build_source_record
from mnnlab.data.groups import Design
from mnnlab.data.history import record_arguments, record_details, record_step, record_version
from mnnlab.data.matrix_lookup import find_embedding, find_expression, has_genes, require_writable
from mnnlab.data.memory import measure_resource_usage
from mnnlab.data.obs_columns import BatchKey, encode_design, encode_protected_column
from mnnlab.data.runs import RunFit, RunInputs, RunRecord, store_graph
from mnnlab.errors import InputError, format_names, translate_memory_errors, warn
from mnnlab.io.cache import CacheDirectory
from mnnlab.methods.outcome import Outcome
from mnnlab.methods.registry import DEFAULT_METHOD, Method, find_method
from mnnlab.methods.resource_limits import check_limits, select_device
from mnnlab.methods.run_summary import summarize_run
from mnnlab.methods.runner import describe_uncorrected_batches, run_method
from mnnlab.methods.task import Task
from mnnlab.preprocess.droplets import validate_droplets_filtered
from mnnlab.preprocess.preprocessor import MAX_FIT_CELLS, MAX_RANKING_CELLS
from mnnlab.results.result import Result
from mnnlab.results.source import build_preprocessor
from mnnlab.schema import PRECOMPUTED_PREFIX


@translate_memory_errors
@record_step("input")
def integrate(
    adata: AnnData,
    *,
    batch_key: BatchKey,
    method: str = DEFAULT_METHOD,
    label_key: str | None = None,
    protect_key: str | None = None,
    layer: str | None = None,
    use_rep: str | None = None,
    key_added: str | None = None,
    cache: CacheDirectory = None,
    rng: int | np.random.Generator | None = 0,
    device: str = "auto",
    **options: Any,
) -> Result:
    """Remove batch effects, and store the corrected embedding.

    Parameters
    ----------
    adata
        AnnData with counts or log-normalised values, in memory or backed.
    batch_key
        Column of `adata.obs` with the batches. With a list, each combination of values is a batch.
    method
        A name in `mnnlab.METHODS`, or `"obsm:KEY"` to record an existing embedding as a run.
    label_key
        Column of `adata.obs` with cell types, which may have missing values. Only supervised
        methods receive it.
    protect_key
        Column of `adata.obs` with conditions whose differences must be preserved. Only `mnnet` and
        `smnnet` support it.
    layer
        Layer name, `"X"` or `"raw"`. If `None`, the count matrix is detected. To state the value
        type too, append it: `"X:counts"`, `"X:log"` or `"X:scaled"`.
    use_rep
        Key of an embedding in `adata.obsm` to correct instead of the expression matrix.
    key_added
        Key of the run. If `None`, it is `"X_<method>"`.
    cache
        Directory in which the fitted preprocessing is cached for other processes.
    rng
        Seed or generator. The same seed gives the same result.
    device
        `"cpu"`, `"cuda"`, or `"auto"` for a GPU if there is one with enough free memory.
    **options
        Options of `method`. Each method has its own; the manual's page on methods lists them.

    Returns
    -------
    A `Result` for the run. The call writes the embedding to `adata.obsm[key]` and a record to
    `adata.uns["mnnlab"][key]`. `bbknn` writes the graph `adata.obsp["bbknn_connectivities"]`
    instead of an embedding.

    Raises
    ------
    InputError
        If a column, layer, method or option is invalid, or the data has only one batch.
    LimitError
        If the data exceeds the method's limits or the available memory.
    MissingPackageError
        If the method requires a package that is not installed.

    Warns
    -----
    MnnlabWarning
        If a batch is left uncorrected.

    Examples
    --------
    >>> adata = mnnlab.datasets.simulate_counts()
    >>> result = mnnlab.integrate(adata, batch_key="batch")
    >>> result.key
    'X_mnnet'
    """
    require_writable(adata)
    spec = find_method(method)
    validated_options = spec.parse_options(options)
    seed = resolve_seed(rng)
    spec.require_ready(label_key is not None, protect_key is not None)
    _validate_keys(spec, use_rep, key_added)
    if method.startswith(PRECOMPUTED_PREFIX):
        embedding_key = method.removeprefix(PRECOMPUTED_PREFIX)
        precomputed = find_embedding(adata, embedding_key)
        spec = replace(spec, run=lambda *_: precomputed)
        key_added = key_added or embedding_key
    design = _encode_method_design(spec, adata, batch_key, label_key)
    protected = encode_protected_column(adata.obs, protect_key, design.batches)
    design = replace(design, protected=protected)
    expression = _find_input_matrix(spec, adata, design, layer, use_rep)
    check_limits(spec, validated_options, adata.n_obs, adata.n_vars, len(design.batches))
    torch_device = select_device(device, spec, validated_options, adata.n_obs, adata.n_vars)

    with measure_resource_usage() as usage:
        input_embedding = find_embedding(adata, use_rep) if use_rep else None
        preprocessor = None
        if expression:
            preprocessor = build_preprocessor(
                adata,
                expression,
                design.batches,
                torch_device,
                n_genes=validated_options.n_genes,
                n_pcs=validated_options.n_pcs,
                cache=cache,
            )
        task = Task(design, validated_options, seed, torch_device, input_embedding, preprocessor)
        outcome = run_method(spec, task)
        fit = _build_fit(spec, task, outcome, use_rep)
    if NOTES_KEY in adata.uns:
        fit.notes.append(str(adata.uns[NOTES_KEY]))
    for caution in fit.cautions:
        warn(caution)

    inputs = RunInputs(
        batch_key=batch_key if isinstance(batch_key, str) else list(batch_key),
        label_key=label_key if spec.supervised else None,
        protect_key=protect_key,
        layer=layer,
        use_rep=use_rep,
    )
    settings = {"rng": seed, "device": str(torch_device)}
    settings |= validated_options.model_dump(mode="json")
    fit = replace(fit, id=compute_digest(method, inputs, settings, usage), **vars(usage))
    key = key_added or (method if outcome.graph else f"X_{method}")
    _store_outcome(adata, key, outcome)
    run = RunRecord(key, method, inputs, settings, fit)
    run.save_as_latest(adata)
    _record_run(run, spec, design)
    return Result(adata, key)


def _record_run(run: RunRecord, spec: Method, design: Design) -> None:
    """Add the resolved arguments and the facts of `run` to the history step."""
    record_arguments(**vars(run.inputs), **run.settings, key_added=run.key)
    sizes = design.batches.sizes
    record_details(**summarize_run(run), n_batches=len(sizes), largest_batch=sizes.max())
    if run.fit.basis and sizes.sum() > MAX_FIT_CELLS:
        record_details(pca_cells=MAX_FIT_CELLS)
    if run.fit.basis and sizes.sum() > MAX_RANKING_CELLS:
        record_details(ranking_cells=MAX_RANKING_CELLS)
    if spec.package:
        record_version(spec.package)


def _validate_keys(spec: Method, use_rep: str | None, key_added: str | None) -> None:
    if use_rep is not None and not spec.takes_embedding:
        raise InputError(
            f"The method {spec.name!r} needs expression, so cannot start from use_rep. "
            f"Leave it out, or choose a method that can, such as {DEFAULT_METHOD!r}.",
            parameter="use_rep",
        )
    is_storable = isinstance(key_added, str) and key_added != "" and "/" not in key_added
    if key_added is not None and not is_storable:
        raise InputError(
            f"key_added={key_added!r} cannot be saved. Use a name without a slash.",
            parameter="key_added",
        )
    if use_rep == (key_added or f"X_{spec.name}") and spec.name != "uncorrected":
        raise InputError(
            f"The result would overwrite its input {use_rep!r}. Set another key_added.",
            parameter="key_added",
        )


def _find_input_matrix(
    spec: Method, adata: AnnData, design: Design, layer: str | None, use_rep: str | None
) -> Expression | None:
    if use_rep:
        with suppress(InputError):  # a run that starts from an embedding needs no genes
            return find_expression(adata, layer, design.batches)
        return None
    _require_genes(spec, adata)
    expression = find_expression(adata, layer, design.batches)
    validate_droplets_filtered(expression, design.batches)
    return expression


def _require_genes(spec: Method, adata: AnnData) -> None:
    if has_genes(adata) or not adata.obsm:
        return
    if spec.takes_embedding:
        raise InputError(
            f"The data has no genes. Start from use_rep= ({format_names(adata.obsm)}).",
            parameter="use_rep",
        )
    raise InputError(
        f"The data has no genes, which {spec.name!r} needs. Choose a method that can start from "
        f"use_rep, such as {DEFAULT_METHOD!r}.",
        parameter="method",
    )


def _encode_method_design(
    spec: Method, adata: AnnData, batch_key: BatchKey, label_key: str | None
) -> Design:
    """Encode the design, without the labels unless `spec` is supervised."""
    design = encode_design(adata.obs, batch_key, label_key)
    if len(design.batches) < 2 and not spec.takes_one_batch:
        raise InputError(
            f"batch_key={batch_key!r} has only one batch, {design.batches.names[0]!r}, so there "
            "is nothing to correct. Name another column, or use method='uncorrected'.",
            parameter="batch_key",
        )
    if not spec.supervised or design.labels is None:
        return Design(design.batches, None, design.notes)
    is_present = design.count_cells().iloc[: len(design.labels)] > 0
    if spec.needs_shared_label and is_present.sum(axis=1).max() < 2:
        first_labels, second_labels = (
            format_names(is_present.index[is_present[batch]], 3) or "none"
            for batch in is_present.columns[:2]
        )
        raise InputError(
            f"No label in {label_key!r} occurs in two batches (one has {first_labels}; another "
            f"{second_labels}), so {spec.name!r} has nothing to match. Give shared types the same "
            "name, which mnnlab.match_labels(..., key_added=...) finds from the cells, or use "
            "'smnnet'.",
            parameter="label_key",
        )
    return design


def _build_fit(spec: Method, task: Task, outcome: Outcome, use_rep: str | None) -> RunFit:
    notes = [*outcome.notes, *task.design.notes]
    pca_model = None
    variable_genes = None
    if use_rep:
        notes.append(f"Started from obsm[{use_rep!r}].")
    elif not spec.name.startswith(PRECOMPUTED_PREFIX):
        expression = task.preprocessor.expression
        pca_model = task.preprocessor.pca_model._asdict()
        variable_genes = get_gene_identifiers(expression.get_var(task.preprocessor.genes))
        notes.append(expression.description)
        if n_empty := task.preprocessor.pca_model.n_empty_cells:
            notes.append(
                f"{n_empty:,} cells are empty, so their positions mean nothing. "
                "mnnlab.filter_cells(adata, min_genes=1) removes them."
            )
    source = None
    if preprocessor := task.optional_preprocessor:
        source = build_source_record(preprocessor.expression, preprocessor.ratio_fingerprint)
    return RunFit(
        notes=notes,
        cautions=describe_uncorrected_batches(task, outcome),
        history=outcome.history,
        pairs=np.concatenate([np.empty((0, 2), np.int32), *outcome.rounds]),
        pairs_a_round=np.array([len(pairs) for pairs in outcome.rounds], int),
        kept_round=outcome.kept_round % max(len(outcome.rounds), 1) + 1,
        corrects=bool(spec.correct and preprocessor),
        source=source,
        basis=pca_model,
        variable_genes=variable_genes,
        fitted=outcome.fitted,
        by_cell=outcome.by_cell,
        by_gene=outcome.by_gene,
    )


def _store_outcome(adata: AnnData, key: str, outcome: Outcome) -> None:
    if outcome.graph is None:
        with suppress_anndata_warnings():
            adata.obsm[key] = outcome.embedding
        return
    distances, connectivities = outcome.graph
    n_neighbors = int(np.diff(distances.indptr).max())
    store_graph(adata, key, distances, connectivities, n_neighbors=n_neighbors)
