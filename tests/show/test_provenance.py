"""The methods paragraph states the steps that ran, and no others."""

import html
import re

import pytest

import mnnlab
from mnnlab.show.steps import DESCRIBERS
from tests.helpers import FIXTURES, run_integration, simulate_adata


def render_paragraph(*results):
    markup = str(mnnlab.show.provenance(*results))
    return html.unescape(re.sub("<[^>]+>", "", markup.partition("<ol>")[0]))


def test_removed_cells_are_reported_after_saving_and_integrating_again(tmp_path):
    adata = mnnlab.filter_cells(simulate_adata(), min_counts=2200)
    mnnlab.write(adata, tmp_path / "saved.h5ad")
    result = run_integration(mnnlab.read(tmp_path / "saved.h5ad"))
    paragraph = render_paragraph(result)
    assert "fewer than 2,200 counts" in paragraph
    assert f"removed {160 - adata.n_obs} of 160 cells and left {adata.n_obs}" in paragraph
    assert "the 2 batches" in paragraph and "50 principal components" in paragraph


@pytest.mark.filterwarnings("ignore:mads was not applied")
@pytest.mark.parametrize("has_mito_genes", [True, False])
def test_mitochondrial_filter_is_cited_only_if_it_applied(has_mito_genes):
    adata = simulate_adata()
    if has_mito_genes:
        adata.var_names = ["MT-CO1", *adata.var_names[1:]]
    adata = mnnlab.filter_cells(adata, mads=5)
    assert ("mitochondrial" in render_paragraph(adata)) == has_mito_genes


def test_reimplementation_is_not_credited_to_the_original_software():
    paragraph = render_paragraph(run_integration(simulate_adata(), "seurat"))
    assert "mnnlab's own implementation of seurat [1]" in paragraph


def test_replaced_steps_and_other_runs_are_omitted():
    adata = simulate_adata()
    mnnlab.cluster(run_integration(adata, "seurat"), resolution=3, key_added="other")
    run_integration(adata, k=11)
    result = run_integration(adata, k=12)
    mnnlab.cluster(adata, resolution=2)
    mnnlab.cluster(adata, resolution=0.7)
    paragraph = render_paragraph(result)
    assert re.findall(r"k = (\d+)", paragraph) == ["12"]
    assert re.findall(r"resolution ([\d.]*\d)", paragraph) == ["0.7"]
    assert "seurat" not in paragraph and "seurat" in render_paragraph(adata)


def test_sampling_is_stated():
    result = run_integration(simulate_adata(400, 400), sketch_size=500)
    assert re.search(r"paired in a sketch of \d+", render_paragraph(result))


def test_subsetting_outside_mnnlab_is_stated():
    adata = run_integration(simulate_adata(), "uncorrected").adata
    assert "from 160 to 100" in render_paragraph(adata[:100])
    assert "outside mnnlab" not in render_paragraph(adata)


def test_tests_are_described_only_if_their_tables_are_given():
    adata = mnnlab.datasets.simulate_conditions(3, 40, n_genes=60)
    design = {"sample_key": "sample", "condition_key": "condition", "covariates": "donor"}
    genes = mnnlab.compare_conditions(adata, **design)
    paragraph = render_paragraph(adata, None, genes[genes["significant"]])
    assert re.search(r"~ ?(donor \+ condition|condition \+ donor)", paragraph)
    assert "p_group" in paragraph
    assert "PyDESeq2" not in render_paragraph(adata)


def test_run_of_an_earlier_format_is_described_with_its_own_version():
    adata = mnnlab.read(next((FIXTURES / "version_2").rglob("integrated.h5ad")))
    paragraph = render_paragraph(adata)
    assert "mnnlab 0.5" in paragraph and "corrected with mnnet" in paragraph
    assert "kept" not in paragraph


def test_every_recorded_call_has_a_describer():
    recorded_calls = {name for name in mnnlab.__all__ if is_recorded(getattr(mnnlab, name))}
    assert recorded_calls == set(DESCRIBERS)


def is_recorded(function):
    while hasattr(function, "__wrapped__"):
        if function.__code__.co_name == "call_and_record":
            return True
        function = function.__wrapped__
    return False
