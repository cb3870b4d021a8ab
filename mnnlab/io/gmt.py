"""Gene sets in GMT format: a line for each set, with its name, a description and its genes."""

import re
from collections import defaultdict
from pathlib import Path

from mnnlab.errors import InputError
from mnnlab.io.delimited import open_text

# Some Enrichr libraries write a weight after each gene, as in "TP53,1.0".
_WEIGHT = re.compile(r",-?\d+(\.\d+)?([eE][-+]?\d+)?$")
_REMEDY = (
    "Name an Enrichr library, or a GMT file: a line for each set, with its name, a description "
    "and its genes, separated by tabs."
)


def read_gmt(path: Path, source_name: str) -> dict[str, frozenset[str]]:
    """Read each set's upper-case genes. Lines with the same set name are merged."""
    try:
        with open_text(path) as stream:
            rows = [[field.strip().strip('"') for field in line.split("\t")] for line in stream]
    except (OSError, EOFError, UnicodeError) as error:
        raise InputError(f"Cannot read {source_name}: {error}. {_REMEDY}") from error
    gene_sets: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        for field in filter(None, row[2:]):
            genes = _WEIGHT.sub("", field).split(",") if "," in field else [field]
            gene_sets[row[0]].update(gene.strip().upper() for gene in genes if gene.strip())
    if not gene_sets:
        raise InputError(f"{source_name} gave no gene sets. {_REMEDY}")
    return {name: frozenset(genes) for name, genes in gene_sets.items()}
