"""Tools that work on the embedding of a run: neighbor graphs, UMAPs, clusters and scores."""
