from . import datasets as datasets, pl as pl, show as show
from .annotation.annotate import annotate as annotate
from .annotation.batch_labels import harmonise_labels as harmonise_labels
from .annotation.markers import read_markers as read_markers
from .annotation.rename import rename_clusters as rename_clusters
from .checks.cells import find_populations as find_populations, measure_cells as measure_cells
from .checks.recommend import recommend as recommend
from .checks.run import check as check
from .conditions.composition import compare_composition as compare_composition
from .conditions.conserved import conserved_markers as conserved_markers
from .conditions.genes import compare_conditions as compare_conditions
from .conditions.model import check_design as check_design
from .conditions.pseudobulk import sum_counts as sum_counts
from .conditions.samples import sample_table as sample_table
from .core.progress import listening as listening
from .data.history import get_history as get_history
from .errors import (
    InputError as InputError,
    LimitError as LimitError,
    MissingPackageError as MissingPackageError,
    MnnlabError as MnnlabError,
    MnnlabWarning as MnnlabWarning,
    ReportError as ReportError,
)
from .explorer.app import explore as explore
from .io.read import list_inputs as list_inputs, read as read
from .io.write import write as write
from .mapping.map_query import map_query as map_query, mappable_run as mappable_run
from .mapping.novel_populations import new_populations as new_populations
from .markers.compare import (
    compare_calls as compare_calls,
    count_fates as count_fates,
    deg_accuracy as deg_accuracy,
)
from .markers.degs import compare_degs as compare_degs
from .markers.enrichment import (
    distinct_terms as distinct_terms,
    enrich as enrich,
    enrich_calls as enrich_calls,
    enrich_changes as enrich_changes,
    read_gene_sets as read_gene_sets,
)
from .markers.find import find_markers as find_markers
from .markers.ranked_enrichment import enrich_ranked as enrich_ranked
from .markers.strongest import strongest_markers as strongest_markers
from .methods.expression import expression as expression
from .methods.integrate import integrate as integrate
from .methods.outcome import Outcome as Outcome
from .methods.registry import (
    METHODS as METHODS,
    Options as Options,
    register_method as register_method,
)
from .methods.task import Task as Task
from .metrics.pairs import (
    count_pairs as count_pairs,
    mismatched_share as mismatched_share,
)
from .metrics.significance import compare_scores as compare_scores
from .pl.embedding import plot as plot
from .preprocess.qc import filter_cells as filter_cells, quality as quality
from .preprocess.qc_filters import sample_quality as sample_quality
from .results.result import Result as Result
from .study.api import report as report, run as run
from .study.run_collection import read_runs as read_runs
from .study.run_writer import (
    cell_table as cell_table,
    save_ranking as save_ranking,
    save_run as save_run,
)
from .study.template import copy_template as copy_template
from .tools.cluster import cluster as cluster
from .tools.match_labels import match_labels as match_labels
from .tools.neighbors import neighbours as neighbours
from .tools.score import score as score
from .tools.umap import umap as umap
from .version import __version__ as __version__
from .viewer.write import write_viewer as write_viewer
