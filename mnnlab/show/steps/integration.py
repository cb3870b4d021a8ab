"""Sentences on integration, its scores, and mapping onto it."""

from typing import Any

from mnnlab.data.history import Step
from mnnlab.data.runs import get_run_name
from mnnlab.data.text import to_key_list
from mnnlab.methods.registry import METHODS
from mnnlab.schema import PRECOMPUTED_PREFIX
from mnnlab.show.steps.references import References, format_settings, join_phrases

_SCIB = "Luecken et al. (2022), Nature Methods 19, 41–50."


def describe_integration(step: Step, references: References) -> str:
    method = step.arguments["method"]
    if method.startswith(PRECOMPUTED_PREFIX):
        name = get_run_name(method.removeprefix(PRECOMPUTED_PREFIX))
        return f"The embedding {name} was computed outside mnnlab."
    sentences = [_describe_preprocessing(step.details)]
    if method != "uncorrected":
        sentences.append(_describe_correction(step, references))
        sentences.append(_describe_fitting(step))
        sentences += step.details.get("cautions", [])
    return " ".join(filter(None, sentences))


def _describe_preprocessing(details: dict[str, Any]) -> str:
    if "n_pcs" not in details:
        return ""
    normalization = {
        "counts": "Counts were normalised to 10,000 per cell and log-transformed.",
        "log": "The log-normalised values were used as given.",
    }.get(details["value_type"], "The scaled values were used as given.")
    text = (
        f"{normalization} {details['n_genes']:,} highly variable genes were scaled and reduced to "
        f"{details['n_pcs']} principal components."
    )
    if "pca_cells" in details:
        text += f" The components were fitted on a sample of about {details['pca_cells']:,} cells."
    if "ranking_cells" in details:
        text += f" Genes were ranked on a sample of about {details['ranking_cells']:,} cells."
    return text


def _describe_correction(step: Step, references: References) -> str:
    arguments = step.arguments
    details = step.details
    name = arguments["method"]
    if details.get("citation"):
        name += f" {references.cite(details['citation'])}"
    if details.get("package"):
        name += f", through the package {details['package']}"
    elif details.get("is_reimplemented"):
        name = f"mnnlab's own implementation of {name}"
    batch_columns = join_phrases(to_key_list(arguments["batch_key"]))
    n_batches = f"the {details['n_batches']:,} " if "n_batches" in details else ""
    clauses = [f"Effects of {n_batches}batches ({batch_columns}) were corrected with {name}"]
    if changed_options := _find_changed_options(arguments):
        clauses.append(f"with {format_settings(changed_options)}")
    elif arguments["method"] in METHODS:
        clauses.append("at the default settings")
    if arguments.get("use_rep"):
        clauses.append(f"starting from the embedding {get_run_name(arguments['use_rep'])}")
    if arguments.get("label_key"):
        clauses.append(f"guided by the labels in {arguments['label_key']}")
    if arguments.get("protect_key"):
        clauses.append(f"preserving the differences by {arguments['protect_key']}")
    return f"{', '.join(clauses)}."


def _find_changed_options(arguments: dict[str, Any]) -> dict[str, Any]:
    if arguments["method"] not in METHODS:  # a third-party method that is not installed here
        return {}
    fields = METHODS[arguments["method"]].options.model_fields
    return {
        name: arguments[name]
        for name, field in fields.items()
        if arguments.get(name, field.default) != field.default
    }


def _describe_fitting(step: Step) -> str:
    """Describe a second set of genes, and any sample that the method was fitted on."""
    details = step.details
    n_cells = step.cells_before or 0
    sentences = []
    if "second_pass_genes" in details:
        sentences.append(
            f"The final embedding used the {details['second_pass_genes']:,} genes that best "
            "separated the clusters of a first correction."
        )
    if details.get("paired_cells", n_cells) < n_cells:
        sentences.append(f"Cells were paired in a sketch of {details['paired_cells']:,}.")
    training_cells = details.get("training_cells", step.arguments.get("max_cells", n_cells))
    if training_cells < n_cells:
        sentences.append(
            f"The correction was fitted on a sample of {training_cells:,} cells and applied to all."
        )
    max_batch_cells = step.arguments.get("max_batch_cells")
    if max_batch_cells and max_batch_cells < details.get("largest_batch", 0):
        sentences.append(
            f"The correction was fitted on at most {max_batch_cells:,} cells of each batch and "
            "applied to all."
        )
    return " ".join(sentences)


def describe_scoring(step: Step, references: References) -> str:
    label_key = step.arguments.get("label_key")
    labels = f"the labels in {label_key}" if label_key else "each batch's own clusters as labels"
    text = (
        "Integration was scored with mnnlab's implementation of the scIB metrics "
        f"{references.cite(_SCIB)}, using {labels}"
    )
    if "sample_cells" in step.details:
        text += f", on samples of about {step.details['sample_cells']:,} cells"
    return f"{text}."


def describe_mapping(step: Step, references: References) -> str:
    n_reference_cells = step.arguments["reference"]["n_cells"]
    text = (
        f"The {step.cells_after:,} cells were mapped onto a fixed reference of "
        f"{n_reference_cells:,} cells, one batch at a time"
    )
    if label_key := step.arguments["label_key"]:
        text += f", and labelled ({label_key}) by a weighted vote of their nearest reference cells"
        if n_reference_cells > step.details["max_voting_cells"]:
            text += f", from a sample of about {step.details['max_voting_cells']:,}"
    return f"{text}."
