from .comparison import fates as fates, scores as scores
from .conditions import (
    samples as samples,
    shares as shares,
    top_genes as top_genes,
    volcanoes as volcanoes,
)
from .diagnostics import history as history, quality as quality
from .dot_plot import dots as dots
from .embedding import batch_umaps as batch_umaps, umaps as umaps
from .heatmaps import composition as composition, genes as genes, overlap as overlap, pairs as pairs
from .mixing_bars import mixing as mixing
from .query_umap import mapping as mapping
