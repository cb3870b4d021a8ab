"""Access to an AnnData: its matrices, genes, batches, labels and stored runs."""
