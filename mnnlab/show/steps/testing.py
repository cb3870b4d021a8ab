"""Sentences on statistical tests."""

from mnnlab.data.history import Step
from mnnlab.show.steps.references import References, join_phrases

_VAN_ELTEREN = (
    "van Elteren (1960), Bulletin of the International Statistical Institute 37, 351–361."
)
_PYDESEQ2 = "Muzellec et al. (2023), Bioinformatics 39, btad547."
_EDGER_FILTER = "Chen, Lun and Smyth (2016), F1000Research 5, 1438."
_DECOUPLER = "Badia-i-Mompel et al. (2022), Bioinformatics Advances 2, vbac016."
_CAMERA = "Wu and Smyth (2012), Nucleic Acids Research 40, e133."
_PARTIAL_CONJUNCTION = "Benjamini and Heller (2008), Biometrics 64, 1215–1222."


def describe_marker_test(step: Step, references: References) -> str:
    arguments = step.arguments
    test = "a Wilcoxon rank-sum test"
    if arguments["batch_key"]:
        test += f" stratified by batch {references.cite(_VAN_ELTEREN)}"
    return (
        f"Marker genes of the groups in {arguments['group_key']} were found with {test}, at a "
        f"Benjamini–Hochberg adjusted p below {arguments['max_p_adjusted']:g}, an absolute natural "
        f"log fold change above {arguments['min_log_fold_change']:g}, and detection in over "
        f"{100 * arguments['min_share']:g}% of either group's cells."
    )


def describe_deg_comparison(step: Step, references: References) -> str:
    return "As a diagnostic, the highly variable genes were also tested with the batches pooled."


def describe_conserved_markers(step: Step, references: References) -> str:
    return (
        "Conserved markers were those that a Wilcoxon rank-sum test found within every level of "
        f"{step.arguments['condition_key']}."
    )


def describe_condition_test(step: Step, references: References) -> str:
    arguments = step.arguments
    details = step.details
    unit = details["pooling_key"] or "sample"
    grouping = f"{unit} and group ({arguments['group_key']})" if arguments["group_key"] else unit
    text = (
        f"To compare {join_phrases(details['comparisons'])}, raw counts were summed by {grouping} "
        f"for {details['n_samples']:,} replicates, omitting sums of fewer than "
        f"{arguments['min_cells']} cells. "
    )
    if not details["is_replicated"]:
        return f"{text}Without replication, only fold changes were computed."
    return (
        f"{text}Genes that passed the criteria of edgeR's filterByExpr "
        f"{references.cite(_EDGER_FILTER)}, or had a mean of at least {details['min_count']} "
        "counts at the median library size, were tested with PyDESeq2's Wald test "
        f"{references.cite(_PYDESEQ2)} and the design {details['formula']}. A gene was called at a "
        f"Benjamini–Hochberg adjusted p below {arguments['max_p_adjusted']:g} within its group, "
        "provided that some gene of the group also passed under a t distribution with the residual "
        f"plus {details['prior_df']} degrees of freedom (p_group). A change was not called if "
        "ambient RNA from another group's markers explained it and the remaining groups did not "
        "contradict this."
    )


def describe_composition_test(step: Step, references: References) -> str:
    text = (
        f"The proportions of the groups in {step.arguments['group_key']} were compared by "
        f"overdispersed logistic regression on {step.details['n_samples']:,} replicates, with the "
        f"design {step.details['formula']} and Benjamini–Hochberg adjustment."
    )
    if split_groups := step.details["split_groups"]:
        names = join_phrases(map(str, split_groups))
        text += f" The groups {names} were not tested, since they were split by condition."
    return text


def describe_ranked_enrichment(step: Step, references: References) -> str:
    arguments = step.arguments
    details = step.details
    source = f" from {arguments['gene_sets']}" if isinstance(arguments["gene_sets"], str) else ""
    return (
        f"Gene sets{source} with {arguments['min_size']} to {details['max_size']} tested genes "
        "were scored on log2 fold changes, shrunk for low counts, with decoupler's univariate "
        f"linear model {references.cite(_DECOUPLER)}, allowing for an inter-gene correlation of "
        f"{details['inter_gene_correlation']:g} {references.cite(_CAMERA)}. In groups that passed "
        "the test for any change, a set was called at a Benjamini–Hochberg adjusted p below "
        f"{arguments['max_p_adjusted']:g}, where p was the larger of that test's and of a partial "
        f"conjunction test {references.cite(_PARTIAL_CONJUNCTION)} for a change in at least two of "
        "its genes."
    )
