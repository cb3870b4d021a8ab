"""Count and metadata tables as people, R and spreadsheets save them."""

import gzip

import numpy as np
import pandas as pd
import pytest

import mnnlab

COUNTS = "gene,cell1,cell2,cell3\nACTB,1,0,2.5\nNaN,0,3,4\nNA,5,0.5,0\n"
METADATA = "cell,batch,kind\ncell3,010,T\ncell1,007,NA\ncell2,007,\n"


def drop_index_header(text):
    return text.partition(",")[2]


def quote_fields(text):
    return "".join(
        ",".join(f'"{field}"' for field in line.split(",")) + "\n" for line in text.splitlines()
    )


VARIANTS = {
    "clean": lambda text: text,
    "tabs": lambda text: text.replace(",", "\t"),
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n", 2) + ",,\n",
    "a title": lambda text: "Study 4, run in May\n\n" + text,
    "a padded title": lambda text: "Study 4" + "," * text.splitlines()[0].count(",") + "\n" + text,
    "a separator hint": lambda text: "sep=;\n" + text.replace(",", ";"),
    "R's short header": lambda text: quote_fields(drop_index_header(text)),
    "a blank index header": lambda text: "," + drop_index_header(text),
    "padding": lambda text: text.replace(",", " , "),
    "empty columns": lambda text: text.replace("\n", ",,\n"),
    "no final newline": str.rstrip,
}


@pytest.fixture
def read_text(tmp_path):
    def read_text(counts=COUNTS, metadata=METADATA, name="counts.csv", **options):
        data = counts if isinstance(counts, bytes) else counts.encode()
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        (tmp_path / "cells.csv").write_bytes((metadata or "").encode())
        return mnnlab.read(tmp_path / name, metadata=metadata and tmp_path / "cells.csv", **options)

    return read_text


def assert_matches_example(adata):
    assert adata.var_names.tolist() == ["ACTB", "NaN", "NA"]
    assert adata.obs_names.tolist() == ["cell1", "cell2", "cell3"]
    np.testing.assert_array_equal(adata.X.toarray(), [[1, 0, 5], [0, 3, 0.5], [2.5, 4, 0]])
    assert adata.obs.astype(object).fillna("-").to_dict("list") == {
        "batch": ["007", "007", "010"],
        "kind": ["NA", "-", "T"],
    }


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_read_gives_the_same_result_for_each_text_variant(read_text, variant):
    assert_matches_example(read_text(VARIANTS[variant](COUNTS), VARIANTS[variant](METADATA)))


def test_read_accepts_a_gzipped_transposed_table(read_text):
    transposed = "\n".join(
        map(",".join, zip(*(line.split(",") for line in COUNTS.splitlines()), strict=True))
    )
    assert_matches_example(read_text(transposed, name="counts.csv.gz"))
    assert read_text(transposed, None).obs_names[0] == "cell1"


def test_read_requires_genes_in_if_the_orientation_is_ambiguous(read_text):
    table = ",a,b\nx,1,2\ny,3,4\nz,5,6\n"
    with pytest.raises(mnnlab.InputError, match="Set genes_in"):
        read_text(table, None)
    assert read_text(table, None, genes_in="columns").shape == (3, 2)


@pytest.mark.parametrize(
    "metadata",
    [
        "batch\ncell1,1.1\ncell2,1.10\ncell3,2\n",
        "Title\ncell,batch\ncell1,1.1\ncell2,1.10\ncell3,2\n",
        "batch,id\n1.1,cell1\n2,cell3\n1.10,cell2\n",
    ],
)
def test_read_accepts_metadata_with_one_column(read_text, metadata):
    assert read_text(metadata=metadata).obs.to_dict("list") == {"batch": ["1.1", "1.10", "2"]}


@pytest.mark.parametrize(
    ("counts", "metadata", "message"),
    [
        (COUNTS.replace(",3,", ",n/a,"), METADATA, "'n/a' in row 'NaN', column 'cell2'"),
        (COUNTS.replace(",3,", ",,"), METADATA, "nothing in row 'NaN', column 'cell2'"),
        ("gene;cell1;cell2\nACTB;1,234;7\nB2M;3;4\n", None, "either 1.234 or 1234"),
        ("gene;cell1;cell2\nACTB;1.000;7\nB2M;3;4\n", None, "either 1.000 or 1000"),
        ("cell1,cell2,cell3\n0,1,2\n0,3,4\n", None, "first column of counts.csv holds numbers"),
        (COUNTS + "Total,6,3.5,6.5\n", METADATA, "ends in a row called 'Total'"),
        (COUNTS.replace("ACTB", "2-Sep"), METADATA, "genes '2-Sep': Excel"),
        (COUNTS.partition("\n")[2], METADATA, "has no header"),
        ("gene;cell1;cell2\nACTB;1.500;7\nB2M;0,5;4\n", None, "either 1.500 or 1500"),
        ("cell1,gene,cell2\n5,ACTB,7\n3,B2M,4\n", None, "move the names in 'gene'"),
        ("", METADATA, "has no table"),
        (
            COUNTS,
            METADATA.replace("\ncell", "\nother"),
            "no row for 3 of the 3 cells, such as 'cell1'",
        ),
        (COUNTS, METADATA + "cell1,other,T\n", "'cell1' occurs twice"),
        (COUNTS, METADATA.replace("010,T", "010,T, naive"), "Line 2 of cells.csv has 4 fields"),
    ],
)
def test_read_names_the_cause_of_an_invalid_table(read_text, counts, metadata, message):
    with pytest.raises(mnnlab.InputError, match=message):
        read_text(counts, metadata)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "xlsx"])
def test_read_preserves_accents_in_excel_formats(encoding, tmp_path):
    (tmp_path / "counts.csv").write_text(COUNTS)
    sheet = pd.DataFrame({"cell": ["cell1", "cell2", "cell3"], "état": ["naïve", "Tµ", "007"]})
    file = tmp_path / ("cells.xlsx" if encoding == "xlsx" else "cells.txt")
    if encoding == "xlsx":
        sheet.to_excel(file, index=False)
    else:
        sheet.to_csv(file, sep="\t", index=False, encoding=encoding)
    obs = mnnlab.read(tmp_path / "counts.csv", metadata=file).obs
    assert obs["état"].tolist() == ["naïve", "Tµ", "007"]


@pytest.mark.parametrize(
    ("counts", "metadata"),
    [
        ("gene,AC.1,X3p.GT.1\nACTB,1,2\nB2M,3,4\n", "barcode,batch\n3p-GT-1,B\nAC-1,A\n"),
        ("gene,1,2\nACTB,1,2\nB2M,3,4\n", '"","id","batch"\n"1",2,"B"\n"2",1,"A"\n'),
        ("cell,sample,ACTB,B2M\nx,s1,1,2\ny,s2,3,4\n", "name,batch\ns2,B\ns1,A\ns3,C\n"),
    ],
    ids=["R's spelling", "numeric ids", "a row for each sample"],
)
def test_read_matches_metadata_to_cells(read_text, counts, metadata):
    assert read_text(counts, metadata).obs["batch"].tolist() == ["A", "B"]


@pytest.mark.parametrize(
    "sheet",
    [
        "sample,condition\nGSM2,stim\nGSM1,ctrl\n",
        "file,condition\nGSM1_a.csv,ctrl\nGSM2_b.csv,stim\n",
        "cell,of,condition\n"
        + "".join(f"cell{n},{s}\n" for s in ("GSM2_b,stim", "GSM1_a,ctrl") for n in (1, 2, 3)),
    ],
)
def test_read_applies_one_sheet_to_several_files(sheet, tmp_path):
    files = [tmp_path / "GSM1_a.csv", tmp_path / "GSM2_b.csv", tmp_path / "sheet.csv"]
    for file, text in zip(files, (COUNTS, COUNTS.replace("5", "7"), sheet), strict=True):
        file.write_text(text)
    assert (
        mnnlab.read(files[:2], metadata=files[2]).obs["condition"].tolist()
        == ["ctrl"] * 3 + ["stim"] * 3
    )


@pytest.mark.parametrize(
    "counts",
    [
        "\tA01\tA02\nACTB\t1\t2\nGAPDH\t3\t4\n__no_feature\t9\t9\n__ambiguous\t9\t9\n",
        "# Program:featureCounts v2; Command:a "
        "b\nGeneid\tChr\tStart\tEnd\tStrand\tLength\tA01\tA02\n"
        "ACTB\t7;7\t1;5\t4;9\t-;-\t1812\t1\t2\nGAPDH\t12\t1\t9\t+\t1285\t3\t4\n",
        ",gene,A01,A02\n0,ACTB,1,2\n1,GAPDH,3,4\n",
        "gene,biotype,A01,A02\nACTB,coding,1,2\nGAPDH,coding,3,4\n",
        ",batch,cluster,kind,ACTB,GAPDH\nA01,1,0,T,1,3\nA02,2,0,B,2,4\n",
        ",A01,A02\nbatch,1,2\nACTB,1,2\nGAPDH,3,4\n",
    ],
)
def test_read_excludes_summary_rows_and_annotations_from_the_matrix(read_text, counts):
    adata = read_text(counts, None)
    assert adata.to_df().to_dict() == {"ACTB": {"A01": 1, "A02": 2}, "GAPDH": {"A01": 3, "A02": 4}}
    assert ("batch" in adata.obs) == ("batch" in counts)


def test_read_keeps_cells_named_like_principal_components(read_text):
    assert read_text("gene,GC_1,PC_1,PC_2\nACTB,1,2,3\nB2M,4,5,6\n", None).n_obs == 3
    assert read_text("cell,ACTB,B2M,PC_1\nx,1,2,3\ny,4,5,6\n", None).var_names.tolist() == [
        "ACTB",
        "B2M",
    ]


def test_read_prefers_the_index_header_to_gene_like_cell_names(read_text):
    assert read_text("gene,RPS1_A01,RPS1_A02\nsox2,1,2\npax6a,3,4\nx,5,6\n", None).shape == (2, 3)


def test_read_drops_cells_that_the_metadata_lacks(read_text):
    with pytest.warns(mnnlab.MnnlabWarning, match="no row for 1 of the cells"):
        assert read_text(COUNTS, METADATA.replace("cell2", "cell4")).obs_names.tolist() == [
            "cell1",
            "cell3",
        ]
