"""Marker tables in each layout give the same types, genes and signs."""

import json

import pandas as pd
import pytest

import mnnlab
from mnnlab.annotation.markers import convert_to_dict, resolve_markers
from mnnlab.explorer.labels_panel import parse_markers

POSITIVE = {"B": ["MS4A1", "CD79A"], "NK": ["GNLY"]}
SIGNED = {"B": ["MS4A1", "CD79A"], "NK": ["GNLY", "CD3E-"]}
VAR = pd.DataFrame(index=["MS4A1", "CD79A", "GNLY", "CD3E", "ACTB", "Dcn", "Lum", "Ptprc"])

POSITIVE_TABLES = {
    "long": "cell_type,gene\nB,MS4A1\nB,CD79A\nNK,GNLY",
    "type written once": "Cell type;Marker\nB;MS4A1\n;CD79A\nNK;GNLY",
    "title": "Table S2, markers\n\ncell_type,gene\nB,MS4A1\nB,CD79A\nNK,GNLY",
    "unquoted lists": "cell_type,markers\nB,MS4A1,CD79A\nNK,GNLY",
    "python lists": "cell_type,markers\nB,\"['MS4A1', 'CD79A']\"\nNK,['GNLY']",
    "numbered columns": "type,gene1,gene2\nB,MS4A1,CD79A\nNK,GNLY,NA",
    "ids": "type,gene_id,gene,gene type\nB,ENSG1,MS4A1,ORF1\nB,ENSG2,CD79A,ORF1\nNK,ENSG3,GNLY,",
    "unknown headings": "Zelle,Kennzeichen\nB,MS4A1\nB,CD79A\nNK,GNLY",
    "confidence": "cell,marker,confidence\nB,MS4A1,high\nB,CD79A,low\nNK,GNLY,high",
    "description": "Gene,Gene name,Type\nMS4A1,CD20 antigen,B\nCD79A,CD79a,B\nGNLY,lysin,NK",
    "colons": "B: MS4A1, CD79A\nNK: GNLY",
    "ragged rows": "B,MS4A1,CD79A\nNK,GNLY",
    "headerless pairs": "MS4A1\tB\nCD79A\tB\nGNLY\tNK",
    "two separators": "B,MS4A1;CD79A\nNK,GNLY;",
    "gmt": "B\tna\tMS4A1\tCD79A\nNK\thttp://example.org\tGNLY",
    "columns": "B,NK\nMS4A1,GNLY\nCD79A,",
    "columns with notes": "B,NK,Comment\nMS4A1,GNLY,ok\nCD79A,,",
    "rows with prose": "B,MS4A1,CD79A,from the atlas\nNK,GNLY,,check this",
    "scanpy's wide table": ",B_n,B_p,NK_n,NK_p\n0,MS4A1,0.01,GNLY,0.01\n1,CD79A,0.01,,",
    "q values": "cluster,gene,qval\nB,MS4A1,0\nB,CD79A,0\nNK,GNLY,0\nNK,ACTB,0.9",
    "matrix with tissues": "tissue,gene,B,NK\nx,MS4A1,1,0\nx,CD79A,1,0\nx,GNLY,0,1",
    "columns from R": '"","B","NK"\n"1","MS4A1","GNLY"\n"2","CD79A",NA',
    "matrix": "Gene,B,NK,other\nMS4A1,1,0,0\nCD79A,1,0,0\nGNLY,0,1,0",
    "annotated matrix": "B,NK,gene,note\n1,,MS4A1,checked\n1,0,CD79A,\nNA,1,GNLY,checked",
    "matrix from R": '"B" "NK"\n"MS4A1" TRUE FALSE\n"CD79A" TRUE FALSE\n"GNLY" FALSE TRUE',
    "transposed matrix": ",MS4A1,CD79A,GNLY\nB,1.0,1.0,0.0\nNK,0.0,0.0,1.0",
    "cellmarker 1": (
        "tissueType\tcancerType\tcellType\tcellName\tcellMarker\tgeneSymbol\tgeneID\n"
        "Blood\tNormal\tNormal cell\tB\tCD20, CD79\tMS4A1, [CD79A], NA\t931, [973], NA\n"
        "Blood\tNormal\tNormal cell\tNK\tLAG2\tGNLY\t10578"
    ),
    "cellmarker 2": (
        "tissue_type,cell_type,cell_name,marker,Symbol,Genetype,Genename,marker_source\n"
        "Blood,Normal cell,B,CD20,MS4A1,protein_coding,B-lymphocyte antigen CD20,Review\n"
        "Blood,Cancer cell,B,CD79a,CD79A,protein_coding,CD79a molecule,Review\n"
        "Blood,Normal cell,NK,GNLY,GNLY,protein_coding,granulysin,Review"
    ),
    "panglaodb": (
        "species\tofficial gene symbol\tcell type\tnicknames\tgene type\tcanonical marker\torgan\n"
        "Mm Hs\tMS4A1\tB\tCD20|MS4A2\tprotein-coding gene\t1\tImmune system\n"
        "Mm Hs\tCD79A\tB\tMB-1\tprotein-coding gene\tNA\tImmune system\n"
        "Hs\tGNLY\tNK\tNKG5\tprotein-coding gene\t1\tImmune system"
    ),
}
SIGNED_TABLES = {
    "leading signs": "cell_type,gene\nB,+MS4A1\nB,CD79A\nNK,GNLY\nNK,-CD3E",
    "anti-markers": "cell_type,markers,anti_markers\nB,MS4A1 CD79A,\nNK,GNLY,CD3E",
    "expressed": "type,gene,expressed\nB,MS4A1,yes\nB,CD79A,yes\nNK,GNLY,yes\nNK,CD3E,no",
    "auc": "group,gene,auc\nB,MS4A1,0.9\nB,CD79A,0.8\nNK,GNLY,0.9\nNK,CD3E,0.1",
    "missing fold changes": (
        "group,names,scores,logfoldchanges\nB,MS4A1,9,\nB,CD79A,8,2\nNK,GNLY,9,\nNK,CD3E,-9,"
    ),
    "suffixes": "B,MS4A1+,CD79A+\nNK,GNLY,CD3E-",
    "two lists": "cell_type,negative_markers,positive_markers\nB,,MS4A1 CD79A\nNK,CD3E,GNLY",
    "signed headings": "type,Markers (+),Markers (-)\nB,MS4A1 CD79A,\nNK,GNLY,CD3E",
    "flags": "type,gene,negative\nB,MS4A1,FALSE\nB,CD79A,FALSE\nNK,GNLY,FALSE\nNK,CD3E,TRUE",
    "weights": "source,target,weight\nB,MS4A1,1\nB,CD79A,0.5\nNK,GNLY,1\nNK,CD3E,-1",
    "words": "type,gene,expression\nB,MS4A1,up\nB,CD79A,up\nNK,GNLY,up\nNK,CD3E,down",
    "matrix": "gene,B,NK\nMS4A1,1,0\nCD79A,1,0\nGNLY,0,1\nCD3E,0,-1",
    "sctype": (
        "tissueType,cellName,geneSymbolmore1,geneSymbolmore2,shortName\n"
        'Immune system,B,"MS4A1,CD79A",,b\nImmune system,NK,GNLY,CD3E,nk'
    ),
    "seurat": (
        '"";"avg_log2FC";"p_val_adj";"cluster";"gene"\n"MS4A1";2,5;0;"B";"MS4A1"\n'
        '"CD79A";2;0;"B";"CD79A"\n"GNLY";3;1,2e-9;"NK";"GNLY"\n"CD3E.1";-0,5;0;"NK";"CD3E"'
    ),
    "scanpy": (
        ",group,names,scores,logfoldchanges,pvals,pvals_adj\n0,B,MS4A1,9,2,0,0\n1,B,CD79A,8,2,0,0\n"
        "2,B,ACTB,1,0.1,0.3,0.9\n3,NK,GNLY,9,3,0,0\n4,NK,CD3E,-5,-1,0,0"
    ),
    "mnnlab": (
        "group,versus,gene,symbol,log_fold_change,significant\nB,rest,1,MS4A1,2,True\n"
        "B,rest,2,CD79A,2,True\nB,rest,3,ACTB,0.1,False\nNK,rest,4,GNLY,3,True\n"
        "NK,rest,5,CD3E,-1,True"
    ),
}


@pytest.fixture
def write_text(tmp_path):
    def write_markers_file(text):
        path = tmp_path / "markers.csv"
        path.write_text(text + "\n")
        return path

    return write_markers_file


@pytest.mark.slow
@pytest.mark.parametrize("var", [None, VAR], ids=["alone", "with data"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *(pytest.param(text, POSITIVE, id=name) for name, text in POSITIVE_TABLES.items()),
        *(pytest.param(text, SIGNED, id=name) for name, text in SIGNED_TABLES.items()),
    ],
)
def test_resolve_markers_gives_same_markers_for_each_layout(write_text, text, expected, var):
    actual = resolve_markers(write_text(text), var)
    assert {name: set(genes) for name, genes in convert_to_dict(actual).items()} == {
        name: set(genes) for name, genes in expected.items()
    }


@pytest.mark.parametrize(
    "text", ["Fibroblast,Dcn,Lum\nLeukocyte,Ptprc", "Fibroblast,Leukocyte\nDcn,Ptprc\nLum,"]
)
def test_read_markers_distinguishes_mouse_symbols_from_types(write_text, text):
    assert convert_to_dict(write_text(text)) == {
        "Fibroblast": ["Dcn", "Lum"],
        "Leukocyte": ["Ptprc"],
    }


def test_read_markers_accepts_cluster_numbers_as_types(write_text):
    assert convert_to_dict(write_text("0,MS4A1,CD79A\n1,GNLY")) == {
        "0": ["MS4A1", "CD79A"],
        "1": ["GNLY"],
    }


def test_read_markers_round_trips_its_result(tmp_path):
    expected = mnnlab.read_markers({"0": ["MS4A1"], "1": ["GNLY", "CD3E-"], "-/-": "CD79A"})
    assert expected["sign"].tolist() == [1, 1, -1, 1]
    mnnlab.write(expected, tmp_path / "markers.csv")
    for source in (expected, tmp_path / "markers.csv"):
        pd.testing.assert_frame_equal(mnnlab.read_markers(source), expected)


def test_read_markers_accepts_workbook_with_sheet_per_type(tmp_path):
    with pd.ExcelWriter(tmp_path / "markers.xlsx") as workbook:
        for name, genes in POSITIVE.items():
            table = pd.DataFrame({"avg_log2FC": 1.5}, genes)
            table.to_excel(workbook, sheet_name=name)
    assert convert_to_dict(tmp_path / "markers.xlsx") == POSITIVE


def test_read_markers_selects_rows_by_tissue(write_text):
    path = write_text("tissueType,cellName,geneSymbolmore1\nBlood,B,MS4A1\nLiver,Hepatocyte,ALB")
    assert mnnlab.read_markers(path, tissue="liver")["gene"].tolist() == ["ALB"]
    assert len(mnnlab.read_markers(path, tissue=["Blood", "Liver"])) == 2
    with pytest.raises(mnnlab.InputError, match="Did you mean 'Liver'"):
        mnnlab.read_markers(path, tissue="livr")
    with pytest.raises(mnnlab.InputError, match="column 'tissue'"):
        mnnlab.read_markers(write_text(POSITIVE_TABLES["long"]), tissue="Liver")


def test_read_markers_requires_type_column_when_ambiguous(write_text):
    path = write_text("coarse,fine,gene\nT,CD4 T,IL7R\nT,CD8 T,CD8A\nB,B,MS4A1")
    with pytest.raises(mnnlab.InputError, match=r"'coarse', 'fine' .*type_column"):
        mnnlab.read_markers(path)
    table = mnnlab.read_markers(path, type_column="fine", gene_column="gene")
    assert table["cell_type"].tolist() == ["CD4 T", "CD8 T", "B"]


def test_read_markers_drops_contradictory_marker_with_warning():
    with pytest.warns(mnnlab.MnnlabWarning, match="CD3E of NK"):
        assert convert_to_dict({"NK": "GNLY CD3E CD3E-"}) == {"NK": ["GNLY"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no positive markers"),
        ("gene,avg_log2FC\nMS4A1,2.5\nCD3E,-1.5", "names no types"),
        (",avg_log2FC,gene\nMS4A1,2.5,MS4A1\nCD3E,1.5,CD3E", "names no types"),
        ("gene,B,NK\nMS4A1,1,0\nCD79A,?,0\nGNLY,0,1", r"'B' has the value '\?'"),
        ("HSC,MPP\nCD34,FLT3\nAVP,SPINK2", "Cannot tell the types"),
        ("cell_type,gene,sign\nB,MS4A1,maybe", "'maybe'"),
        ("cell_type,negative_markers\nB,CD3E", "positive marker"),
        ("group,gene,comparison,treated,control\nB,IFIT1,a against b,a,b", "compares conditions"),
    ],
)
def test_read_markers_rejects_unusable_table_with_cause(write_text, text, message):
    with pytest.raises(mnnlab.InputError, match=message):
        mnnlab.read_markers(write_text(text))


def test_report_accepts_marker_table_with_signs(monkeypatch, tmp_path):
    monkeypatch.setattr("mnnlab.study.api._execute_study", lambda study, _: study)
    (tmp_path / "cells.h5ad").touch()
    markers = mnnlab.read_markers(SIGNED)
    study = mnnlab.report(tmp_path / "cells.h5ad", batch_key="batch", markers=markers)
    assert study.datasets[0].settings.markers == SIGNED


def test_parse_markers_accepts_table_path(write_text):
    assert parse_markers(f"{write_text(SIGNED_TABLES['suffixes'])}\n") == SIGNED


def test_read_markers_reads_signs_from_nested_dict_and_json(tmp_path):
    markers = {"B": ["MS4A1", "CD79A", None], "NK": {"positive": ["GNLY"], "negative": "CD3E"}}
    (tmp_path / "markers.json").write_text(json.dumps(markers, indent="\t"))
    assert convert_to_dict(markers) == convert_to_dict(tmp_path / "markers.json") == SIGNED


def test_read_markers_applies_tissue_and_gene_column_to_matrix():
    table = pd.DataFrame({"organ": list("xxy"), "id": list("abc"), "B": [1, 0, 1], "T": [0, 1, 0]})
    markers = mnnlab.read_markers(table, gene_column="id", tissue="x")
    assert convert_to_dict(markers) == {"B": ["a"], "T": ["b"]}


def test_read_markers_rejects_rankings_of_all_genes():
    genes = [f"CD{number}" for number in range(30)]
    with pytest.raises(mnnlab.InputError, match="same 30 genes"):
        mnnlab.read_markers(pd.DataFrame({"B": genes, "T": genes[::-1]}))
