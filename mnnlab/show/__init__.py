"""Render tables and findings as HTML, for notebooks and reports. All user text is escaped."""

from mnnlab.show.changes import changes, gene_counts, terms
from mnnlab.show.check_views import (
    advice,
    all_findings,
    checks,
    figures,
    findings,
    verdict,
    worries,
)
from mnnlab.show.clusters import cluster_changes, cluster_table
from mnnlab.show.markup import Html, headline, table, text
from mnnlab.show.naming import counterparts, sample_shares, unnamed_clusters
from mnnlab.show.overview import overview
from mnnlab.show.provenance import provenance
from mnnlab.show.quality_history import quality_history
from mnnlab.show.quality_views import cautions, quality
from mnnlab.show.reports import failures, reports
from mnnlab.show.score_views import metrics, ranking

__all__ = [
    "Html",
    "advice",
    "all_findings",
    "cautions",
    "changes",
    "checks",
    "cluster_changes",
    "cluster_table",
    "counterparts",
    "failures",
    "figures",
    "findings",
    "gene_counts",
    "headline",
    "metrics",
    "overview",
    "provenance",
    "quality",
    "quality_history",
    "ranking",
    "reports",
    "sample_shares",
    "table",
    "terms",
    "text",
    "unnamed_clusters",
    "verdict",
    "worries",
]
