"""Sentences on reading, quality control and doublets."""

from mnnlab.data.history import Step
from mnnlab.show.steps.references import References, format_count, join_phrases

_SCRUBLET = "Wolock, Lopez and Klein (2019), Cell Systems 8, 281–291."
_SCDS = "Bais and Kostka (2020), Bioinformatics 36, 1150–1158."
_LIMIT_PHRASES = {
    "min_genes": "fewer than {:,g} detected genes",
    "max_genes": "more than {:,g} detected genes",
    "min_counts": "fewer than {:,.0f} counts",
    "max_counts": "more than {:,.0f} counts",
    "max_mito": "over {:g}% mitochondrial counts",
}
_METRIC_NAMES = {
    "genes": "detected genes",
    "counts": "total counts",
    "mito": "mitochondrial percentage",
}


def describe_reading(step: Step, references: References) -> str:
    n_inputs = format_count(step.details["n_samples"], "count matrix", "count matrices")
    return f"{step.cells_after:,} cells were read from {n_inputs}."


def describe_quality(step: Step, references: References) -> str:
    """Describe the criteria of a QC table. Only `filter_cells` removes cells."""
    return " ".join(filter(None, [_describe_limits(step), _describe_doublets(step, references)]))


def _describe_limits(step: Step) -> str:
    arguments = step.arguments
    metrics = step.details.get("metrics", [])
    criteria = [
        phrase.format(arguments[name])
        for name, phrase in _LIMIT_PHRASES.items()
        if arguments.get(name) is not None and name.partition("_")[2] in metrics
    ]
    if arguments.get("mads") and metrics:
        metric_names = join_phrases([_METRIC_NAMES[name] for name in metrics], "or")
        median = "their sample's median" if arguments["batch_key"] else "the median"
        criteria.append(
            f"{metric_names} over {arguments['mads']:g} median absolute deviations from {median}"
        )
    if not criteria:
        return ""
    text = f"Cells failed quality control if they had {', or '.join(criteria)}."
    if n_distinct := step.details.get("n_distinct"):
        text += (
            f" The {n_distinct:,} cells of atypical clusters that had specific markers were "
            "also passed within that distance of their own population's median."
        )
    return text


def _describe_doublets(step: Step, references: References) -> str:
    if "n_doublets" not in step.details:
        return ""
    scope = " within each sample" if step.arguments["batch_key"] else ""
    outcome = "failed quality control" if step.arguments["doublets"] is True else "were marked"
    return (
        f"Doublets were scored{scope} by co-expression of different clusters' markers (after "
        f"{references.cite(_SCDS)}), proximity to simulated doublets (after "
        f"{references.cite(_SCRUBLET)}) and library size. The threshold minimised the expected "
        "errors at a rate estimated from the data, and shrunk if above "
        f"{step.details['expected_doublet_rate']:.0%}; the {step.details['n_doublets']:,} cells "
        f"above it {outcome}."
    )


def describe_filtering(step: Step, references: References) -> str:
    assert step.cells_before is not None and step.cells_after is not None
    n_removed = step.cells_before - step.cells_after
    if n_removed == 0:
        return f"None of the {step.cells_before:,} cells was removed at this step."
    return (
        f"Filtering removed {n_removed:,} of {step.cells_before:,} cells and left "
        f"{step.cells_after:,}."
    )
