"""Which features are genes, and genes after a genome's prefix."""

import numpy as np
import pandas as pd
import pytest

import mnnlab
from mnnlab.data import matrix_lookup
from mnnlab.data.features import find_genes, is_gene, is_mitochondrial
from tests.helpers import run_integration, simulate_adata

GENES = ["ERCC1", "ERCC6L2", "adt-1", "PROM1", "ADTRP", "INMT-MINDY4", "HLA-A", "MT2A", "CD3E"]


@pytest.mark.parametrize(
    "name",
    [
        "ERCC-00002",
        "GRCh38_ERCC.00130",
        "SIRV101",
        "CD4:SK3|CD4|AHS0032|pAbO",
        "CD4-SK3-CD4-AHS0032-pAbO",
        "ADT_CD19",
        "adt_CD19",
        "TotalSeq-A0251",
        "Hashtag1",
        "SampleTag01_hs|stAbO",
        "antisense_PROKR2",
        "CD19_TotalSeqB",
        "NegControlProbe_00002",
        "UnassignedCodeword-0003",
        "BLANK_0006",
    ],
)
def test_other_features_are_recognized_by_name(name):
    assert is_gene(pd.DataFrame(index=[*GENES, name])).tolist() == [True] * len(GENES) + [False]


@pytest.mark.parametrize(
    ("column", "types"),
    [
        ("feature_types", ["Gene Expression", "Gene Expression", "Genomic Control"]),
        ("feature_biotype", ["gene", "gene", "spike-in"]),
        ("feature_type", ["protein_coding", "lncRNA", "Antibody Capture"]),
    ],
)
def test_other_features_are_recognized_by_type(column, types):
    assert is_gene(pd.DataFrame({column: types}, list("abc"))).tolist() == [True, True, False]


@pytest.mark.parametrize("prefix", ["", "GRCh38_", "GRCh38-", "mm10---", "Mmul_10-2020-A___"])
def test_genes_are_found_after_a_genome_prefix(prefix):
    var = pd.DataFrame(index=[prefix + name for name in ["MT-CO1", "ND1", *GENES]])
    assert np.flatnonzero(is_mitochondrial(var)).tolist() == [0, 1]
    assert find_genes(var, ["cd3e", "HLA-A", "A"]).tolist() == [10, 8, -1]


def test_run_that_took_spike_ins_for_genes_is_restored(monkeypatch):
    adata = simulate_adata()
    adata.var_names = [*(f"ERCC-{index:05}" for index in range(20)), *adata.var_names[20:]]
    with monkeypatch.context() as patch:
        patch.setattr(matrix_lookup, "is_gene", lambda var: np.ones(len(var), bool))
        run_integration(adata)
        expected = mnnlab.expression(adata).X
    np.testing.assert_array_equal(mnnlab.expression(adata).X, expected)
