"""Study files and command lines, up to the point where a kernel would start."""

import subprocess
import sys

import pytest

import mnnlab
from mnnlab.cli import main
from mnnlab.study import run_study
from mnnlab.study.redaction import redact_paths
from mnnlab.study.study import load_study
from tests.helpers import simulate_adata

STUDY_YAML = """\
batch_key: batch
label_key: no
datasets:
  - data: a/x.h5ad
    qc: {min_genes: 10}
  - data: b/x.h5ad
    name: 007
    methods: mnnet, obsm:X_scVI
methods:
  - seurat
  - deepmnn: {alpha: [1e-3, 0.1], loss: [released, paper]}
"""


@pytest.fixture(autouse=True)
def data_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        (tmp_path / name).mkdir()
        simulate_adata().write_h5ad(tmp_path / name / "x.h5ad")


@pytest.fixture
def studies(monkeypatch):
    captured_studies = []
    monkeypatch.setattr(run_study, "run_study", lambda study, *_: captured_studies.append(study))
    return captured_studies


def load_study_text(text, directory):
    (directory / "study.yml").write_bytes(text.encode())
    return load_study(directory / "study.yml")


@pytest.mark.parametrize(
    "transform",
    [
        str,
        "\ufeff{}".format,
        "---\n# notes\n\n{}\n\n".format,
        lambda text: text.replace("\n", " \r\n"),
    ],
)
def test_load_study_expands_grids_and_keeps_scalars_as_text(transform, tmp_path):
    first, second = load_study_text(transform(STUDY_YAML), tmp_path).datasets
    assert [variant.title for variant in first.variants] == [
        "seurat",
        "deepmnn",
        "deepmnn (loss=paper)",
        "deepmnn (alpha=0.1)",
        "deepmnn (alpha=0.1, loss=paper)",
    ]
    assert (first.settings.qc.min_genes, first.settings.label_key) == (10, "no")
    assert (second.name, [variant.title for variant in second.variants]) == (
        "007",
        ["mnnet", "X_scVI"],
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("batch_key", "batchkey", "Did you mean 'batch_key'"),
        ("min_genes", "min_gene", "Did you mean 'min_genes'"),
        ("alpha", "alpah", "Did you mean 'alpha'"),
        ("1e-3", "'0,001'", "alpha='0,001' is not valid"),
        ("a/x", "a/y", "Did you mean .*x.h5ad"),
        ("  - seurat", "\t- seurat", "line 10"),
        ("label_key: no", "batch_key: other", "line 2: 'batch_key' is given twice"),
        ("batch_key: batch\n", "", "'batch_key' is required"),
        ("label_key: no", "name: 007", "Two data sets are called '007'"),
    ],
)
def test_load_study_rejects_invalid_settings(old, new, message, tmp_path):
    with pytest.raises(mnnlab.InputError, match=message):
        load_study_text(STUDY_YAML.replace(old, new), tmp_path)


def test_main_builds_a_study(studies):
    flags = (
        "--batch-key batch --methods mnnet,seurat --set mnnet.k=10,20 --min-genes 5 --marker "
        "T=Gene1,Gene2 --no-trials"
    )
    assert main(["report", "a/x.h5ad", "b/x.h5ad", *flags.split()]) == 0
    first, second = studies[0].datasets
    assert (first.name, second.name) == ("a-x", "b-x")
    assert [variant.title for variant in first.variants] == [
        "mnnet (k=10)",
        "mnnet (k=20)",
        "seurat",
    ]
    assert first.settings.qc.min_genes == 5
    assert first.settings.markers == {"T": ["Gene1", "Gene2"]}
    assert first.settings.trials is False


@pytest.mark.parametrize("flags", ["--batch-key file", "--batch-key batch --join"])
def test_main_joins_files_without_the_batch_column(studies, flags):
    assert main(["report", "a/x.h5ad", "b/x.h5ad", *flags.split()]) == 0
    assert [len(dataset.settings.data) for dataset in studies[0].datasets] == [2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch-key batch --lable-key cell_type", "Did you mean '--label-key'"),
        ("--batch-key batch --methods ismnn", "needs cell-type labels"),
        ("--batch-key batch --set mnnet.kk=3", "Did you mean 'k'"),
        ("--batch-key bach", "Did you mean 'batch'"),
        ("--batch-key batch --methods obsm:X_scVI", "no embedding"),
        ("--batch-key batch --label-key cell_type --contrast T B", "no cell type"),
        ("--batch-key batch --out a/x.h5ad", "is a file"),
    ],
)
def test_main_rejects_invalid_input_before_starting_a_kernel(flags, message, capsys, tmp_path):
    assert main(["report", "a/x.h5ad", *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.ipynb"))


def test_report_preserves_a_foreign_index_page(tmp_path):
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(mnnlab.InputError, match="not mnnlab's"):
        mnnlab.report("a/x.h5ad", batch_key="batch", out=tmp_path)
    assert (tmp_path / "index.html").read_text() == "mine"


@pytest.mark.slow
def test_main_rejects_an_option_without_heavy_imports():
    script = (
        "import sys, mnnlab.cli; mnnlab.cli.main('report a/x.h5ad --batch-key b --set "
        "kk=1'.split()); print(*sys.modules)"
    )
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert "Did you mean 'k'" in process.stderr
    assert not {"torch", "anndata", "pandas", "papermill"} & set(process.stdout.split())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("File /home/ann/my data/run.py:3, in f", "File run.py:3, in f"),
        ("No file 'C:\\Users\\ann\\x.h5ad'", "No file 'x.h5ad'"),
        ("~/env/lib/a.py", "a.py"),
        ("CD4+/CD25 T/NK at https://example.org/a/b", "CD4+/CD25 T/NK at https://example.org/a/b"),
    ],
)
def test_redact_paths_removes_directories(text, expected):
    assert redact_paths(text) == expected


@pytest.mark.slow
def test_run_study_does_not_import_torch():
    code = "import sys, mnnlab.study.run_study; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_main_accepts_the_same_cells_in_separate_datasets(studies):
    adata = simulate_adata()
    adata.obs_names = [
        f"{'ACGT' * 3}{number:b}".translate({48: "A", 49: "C"}) for number in range(160)
    ]
    for name in ("old", "new"):
        adata.to_df().assign(batch=adata.obs["batch"]).to_csv(f"{name}.csv")
    assert main(["report", "old.csv", "new.csv", "--batch-key", "batch"]) == 0
    assert [dataset.name for dataset in studies[0].datasets] == ["old", "new"]


def test_main_accumulates_repeated_options(studies):
    flags = (
        "--sample-key batch --condition-key c --covariates donor --covariates sex,age "
        "--conditions drug --conditions control --marker T=Gene1 --marker T=Gene2 "
        "--methods mnnet --methods seurat --set mnnet.k=10 --set mnnet.k=20"
    )
    assert main(["report", "a/x.h5ad", *flags.split()]) == 0
    (dataset,) = studies[0].datasets
    assert dataset.settings.covariates == ["donor", "sex", "age"]
    assert dataset.settings.conditions == ["drug", "control"]
    assert dataset.settings.markers == {"T": ["Gene1", "Gene2"]}
    assert [variant.title for variant in dataset.variants] == [
        "mnnet (k=10)",
        "mnnet (k=20)",
        "seurat",
    ]


@pytest.mark.parametrize(
    "flags", ["--label-key a --label-key b", "--parameter a=1 --parameter a=2"]
)
def test_main_rejects_a_second_value_of_a_single_valued_option(flags, capsys):
    assert main(["report", "a/x.h5ad", "--batch-key", "batch", *flags.split()]) == 2
    assert flags.split()[0] in capsys.readouterr().err


def test_glob_patterns_are_expanded_in_commands_and_study_files(studies, tmp_path):
    assert main(["report", "*/x.h5ad", "--batch-key", "batch"]) == 0
    assert [dataset.name for dataset in studies[0].datasets] == ["a-x", "b-x"]
    directory = (tmp_path / "a").rename(tmp_path / "[2027] study")
    (directory / ".hidden.h5ad").touch()
    (dataset,) = load_study_text("data: '*.h5ad'\nbatch_key: batch", directory).datasets
    assert dataset.settings.data == [str(directory / "x.h5ad")]
    with pytest.raises(mnnlab.InputError, match=r"No file matches the pattern '\*.loom'"):
        mnnlab.read("*.loom")
