"""The built-in notebooks, and custom templates."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell

import mnnlab
from mnnlab.cli import main
from mnnlab.preprocess.thresholds import Thresholds
from mnnlab.study.settings import DataSettings
from mnnlab.study.template import TEMPLATE_DIRECTORY, Template
from tests.helpers import simulate_adata
from tests.notebook_expectations import EXPECTED

NOTEBOOKS = [
    *TEMPLATE_DIRECTORY.glob("*.ipynb"),
    *(TEMPLATE_DIRECTORY.parent / "notebooks").glob("*.ipynb"),
]
PUBLIC_MODULES = {name: getattr(mnnlab, name) for name in ("datasets", "pl", "show")} | {
    "mnnlab": mnnlab
}
CUSTOM_CELL = """
import matplotlib.pyplot as plt
from IPython.display import Markdown

plt.hist(adata.obsm[result.key][:, 0], bins=bins)
plt.show()
print("printed", repr(donor), bins + 1, "from", data)
display(Markdown("**strongly** said"), adata.obs.head(2), show.text(str(out)))
Path = __import__("pathlib").Path
_ = Path(out, "custom.txt").write_text("output")
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "secret").mkdir()
    monkeypatch.chdir(tmp_path / "secret")
    simulate_adata().write_h5ad("data.h5ad")


def find_private_names(source):
    """List the imports and attributes in `source` that are not in mnnlab's public API."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names if alias.name.startswith("mnnlab.")]
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("mnnlab"):
            module = PUBLIC_MODULES.get(node.module.removeprefix("mnnlab."))
            public_names = module.__all__ if module else []
            names += [alias.name for alias in node.names if alias.name not in public_names]
        elif isinstance(node, ast.Attribute):
            module = PUBLIC_MODULES.get(ast.unparse(node.value).removeprefix("mnnlab."))
            is_private = node.attr not in module.__all__ if module else node.attr.startswith("_")
            if is_private:
                names.append(node.attr)
    return names


@pytest.mark.parametrize(
    "source",
    [
        "import mnnlab.core",
        "from mnnlab.data.groups import Groups",
        "mnnlab.study.api",
        "pl.style",
        "x._y",
    ],
)
def test_find_private_names_detects_private_imports_and_attributes(source):
    assert find_private_names(source)


@pytest.mark.parametrize("file", NOTEBOOKS, ids=lambda file: file.stem)
def test_notebooks_use_public_names_and_have_one_parameters_cell_and_no_outputs(file):
    cells = [cell for cell in nbformat.read(file, as_version=4).cells if cell.cell_type == "code"]
    assert [name for cell in cells for name in find_private_names(cell.source)] == []
    assert not any(cell.outputs or "assert " in cell.source for cell in cells)
    for snippet in EXPECTED.get(file.stem, {}):
        assert sum(snippet in cell.source for cell in cells) == 1, snippet
    assert sum("parameters" in cell.metadata.get("tags", []) for cell in cells) == 1


def test_method_template_defaults_match_data_settings():
    defaults = Template.from_file(TEMPLATE_DIRECTORY / "method.ipynb").defaults
    settings = DataSettings(data="a", batch_key="batch").model_dump(exclude_none=True)
    shared_names = set(settings) - {"data", "batch_key", "template", "parameters"}
    assert Thresholds(**defaults["qc"]) == Thresholds(**settings["qc"])
    shared_names -= {"qc"}
    shared_names -= {"sample_key", "covariates", "integration_batch_key"}  # for another template
    assert {name: defaults[name] or None for name in shared_names} == {
        name: settings[name] or None for name in shared_names
    }


@pytest.mark.slow
def test_method_template_runs_under_plain_papermill():
    flags = "-p data data.h5ad -p label_key cell_type -p trials False -p out results"
    command = [
        sys.executable,
        "-m",
        "papermill",
        TEMPLATE_DIRECTORY / "method.ipynb",
        "done.ipynb",
        *flags.split(),
    ]
    subprocess.run(command, check=True, capture_output=True)
    assert mnnlab.expression(mnnlab.read("results/integrated.h5ad"), ["Gene1"]).shape == (160, 1)


def write_custom_template(heading="My section"):
    Path("custom.ipynb").unlink(missing_ok=True)
    assert main(["template", "method", "custom.ipynb"]) == 0
    notebook = nbformat.read("custom.ipynb", as_version=4)
    notebook.cells[0].source += "\nbins = 10\ndonor = None"
    notebook.cells += [new_markdown_cell(f"## {heading}"), new_code_cell(CUSTOM_CELL)]
    nbformat.write(notebook, "custom.ipynb")


@pytest.mark.slow
def test_custom_template_reaches_every_report_and_editing_makes_them_stale(monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    write_custom_template()
    Path("study.yml").write_text(
        "data: data.h5ad\nbatch_key: batch\ntrials: false\nmethods: [mnnet, seurat]\n"
        "template: custom.ipynb\nparameters: {bins: 40, donor: 007}"
    )
    mnnlab.run("study.yml")
    pages = list(Path("reports/data").glob("*/report.html"))
    assert len(pages) == 2
    for page in pages:
        text = page.read_text().partition("My section")[2]
        assert 'src="data:image/png' in text
        assert "<strong>strongly</strong>" in text
        assert "printed '007' 41 from data.h5ad" in text
        assert "<th>cell2</th>" in text
        assert page.with_name("custom.txt").read_text() == "output"
        assert "secret" not in page.read_text() + page.with_suffix(".ipynb").read_text()

    modification_time = pages[0].stat().st_mtime_ns
    Path("custom.ipynb").write_text(json.dumps(json.loads(Path("custom.ipynb").read_text())))
    mnnlab.run("study.yml")
    assert pages[0].stat().st_mtime_ns == modification_time
    write_custom_template("Another title")
    flags = "--batch-key batch --no-trials --template custom.ipynb --parameter bins=5"
    assert main(["report", "data.h5ad", *flags.split()]) == 0
    text = Path("reports/data/mnnet/report.html").read_text()
    assert re.search("Another title.*printed None 6", text, re.DOTALL)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("template method custom.ipynb", "Name a new file"),
        ("template methods other.ipynb", "Did you mean 'method'"),
        ("report data.h5ad --batch-key batch --template data.h5ad", "is not a notebook"),
        (
            "report data.h5ad --batch-key batch --template custom.ipynb --parameter bin=3",
            "Did you mean 'bins'",
        ),
        (
            "report data.h5ad --batch-key batch --template custom.ipynb --parameter bins=x",
            "like its default",
        ),
        ("report data.h5ad --batch-key batch --metrics ilsi", "Did you mean 'ilisi'"),
        ("report data.h5ad --batch-key batch --colour-by Gen7", "Did you mean 'Gene7'"),
    ],
)
def test_main_rejects_invalid_template_settings_before_starting_a_kernel(command, message, capsys):
    write_custom_template()
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_execute_template_attributes_an_error_to_the_custom_cell(capsys):
    mnnlab.copy_template("method", "custom.ipynb")
    notebook = nbformat.read("custom.ipynb", as_version=4)
    notebook.cells.insert(2, new_code_cell("my_misspelt_name"))
    nbformat.write(notebook, "custom.ipynb")
    assert main(["report", "data.h5ad", "--batch-key", "batch", "--template", "custom.ipynb"]) == 1
    message = capsys.readouterr().err
    assert "my_misspelt_name" in message
    assert "cell" in message
    assert "custom.ipynb" in message
