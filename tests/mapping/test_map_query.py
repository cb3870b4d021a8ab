"""`map_query` and `new_populations`. Both shared references lack the query's "type 3"."""

import warnings

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from sklearn.neighbors import KNeighborsClassifier

import mnnlab
from mnnlab.mapping import map_query as map_query_module, query_alignment
from tests.helpers import get_dataset_path, run_integration, simulate_adata


def split_query_and_reference(adata):
    """Return batch 3 as the query, and the other batches without type 3, integrated."""
    is_query = adata.obs["batch"] == "batch 3"
    reference = adata[~is_query & (adata.obs["cell_type"] != "type 3")].copy()
    run_integration(reference)
    return adata[is_query].copy(), reference


def is_predicted_correctly(query):
    return query.obs["cell_type_predicted"].astype(str) == query.obs["cell_type"].astype(str)


@pytest.fixture(scope="module")
def data_without_counts(tmp_path_factory):
    """A query, and a reference that was saved with its UMAP but without its matrix."""
    adata = simulate_adata(300, 300, 300, n_genes=1000, n_types=6)
    adata.var["gene_ids"] = [f"ENSG{number:011}" for number in range(1000)]
    query, reference = split_query_and_reference(adata)
    mnnlab.umap(reference)
    reference.X = None  # mapping needs only what the run stored
    path = tmp_path_factory.mktemp("mapping") / "reference.h5ad"
    reference.write_h5ad(path)
    return query, mnnlab.read(path)


@pytest.fixture(scope="module")
def data_with_counts():
    """A query, and a reference that has its counts and a label with a slash."""
    adata = simulate_adata(400, 400, 400, n_genes=1500, n_types=6)
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories({"type 1": "NK/T"})
    return split_query_and_reference(adata)


@pytest.mark.slow
def test_map_query_predicts_known_types_flags_novel_type_and_keeps_reference(data_without_counts):
    query, reference = (adata.copy() for adata in data_without_counts)
    original_reference = reference.copy()
    mnnlab.map_query(query, reference, label_key="cell_type")
    is_novel = query.obs["cell_type"] == "type 3"
    assert is_predicted_correctly(query)[~is_novel].mean() > 0.98
    confidence = query.obs["cell_type_confidence"]
    assert confidence[is_novel].median() < 0.5 < confidence[~is_novel].quantile(0.25)
    table = mnnlab.new_populations(query, label_key="cell_type", group_key="cell_type")
    assert table.set_index("group")["new"][["type 1", "type 2", "type 3"]].tolist() == [0, 0, 1]
    for key in ("X_mnnet", "X_umap_of_mnnet"):
        np.testing.assert_array_equal(reference.obsm[key], original_reference.obsm[key])
        actual = query.obsm[key][query.obs["cell_type"] == "type 1"].mean(axis=0)
        expected = reference.obsm[key][reference.obs["cell_type"] == "type 1"].mean(axis=0)
        scale = np.linalg.norm(reference.obsm[key].std(axis=0))
        assert np.linalg.norm(actual - expected) < 0.15 * scale


@pytest.mark.slow
def test_map_query_matches_genes_by_id_and_counts_missing_genes(data_without_counts):
    query, reference = data_without_counts
    query = query.copy()
    reordered = query[:, ::-1].copy()
    reordered.var_names = reordered.var.pop("gene_ids").rename(None) + ".4"
    mnnlab.map_query(query, reference)
    mnnlab.map_query(reordered, reference)
    np.testing.assert_allclose(reordered.obsm["X_mnnet"], query.obsm["X_mnnet"], atol=0.2)
    incomplete = query[:, 200:].copy()
    with pytest.warns(mnnlab.MnnlabWarning, match="lacks 200 of"):
        mnnlab.map_query(incomplete, reference)
    assert set(incomplete.uns["mnnlab_mapping"]["missing_genes"]) == set(query.var_names[:200])
    with pytest.raises(mnnlab.InputError, match="only 100 of"):
        mnnlab.map_query(query[:, :100].copy(), reference)


def test_map_query_accepts_single_sample_reference_and_rejects_other_methods():
    adata = simulate_adata(200, 150, 150, n_genes=300)
    is_reference = adata.obs["batch"] == "batch 1"
    reference = adata[is_reference].copy()
    query = adata[~is_reference].copy()
    with pytest.warns(mnnlab.MnnlabWarning, match="only one batch"):
        mnnlab.integrate(reference, batch_key="batch")
    mnnlab.map_query(query, reference, label_key="cell_type", batch_key="batch")
    assert is_predicted_correctly(query).all()
    with pytest.raises(mnnlab.InputError, match="only one batch"):
        run_integration(reference, "seurat")
    with pytest.raises(mnnlab.InputError, match="made by 'seurat'"):
        mnnlab.map_query(query, run_integration(adata, "seurat"))


@pytest.mark.slow
def test_map_query_stores_writable_score_for_every_label(data_with_counts, tmp_path):
    query, reference = data_with_counts
    query = query.copy()
    mnnlab.map_query(query, reference, label_key="cell_type")
    mnnlab.write(query, tmp_path / "mapped.h5ad")
    scores = mnnlab.read(tmp_path / "mapped.h5ad").obsm["cell_type_scores"]
    assert scores.shape == (400, 5)
    np.testing.assert_allclose(scores.sum(axis=1), 1, rtol=1e-5)
    assert (scores.to_numpy().argmax(axis=1) == query.obs["cell_type_predicted"].cat.codes).all()


@pytest.mark.slow
@pytest.mark.parametrize(("cell_type", "is_novel"), [("type 3", True), ("type 2", False)])
def test_map_query_detects_novelty_of_single_type_query(data_with_counts, cell_type, is_novel):
    query, reference = data_with_counts
    query = query[query.obs["cell_type"] == cell_type].copy()
    with warnings.catch_warnings(action="ignore", category=mnnlab.MnnlabWarning):
        mnnlab.map_query(query, reference, label_key="cell_type")
    assert (query.obs["cell_type_confidence"].median() < 0.5) == is_novel


@pytest.mark.slow
def test_map_query_maps_gene_panel_into_reference_embedding(data_with_counts):
    query, reference = data_with_counts
    type_means = reference.to_df().groupby(reference.obs["cell_type"]).mean()
    panel_genes = (type_means.var() / type_means.mean()).nlargest(200).index
    panel = query[query.obs["cell_type"] != "type 3", panel_genes].copy()
    mnnlab.map_query(panel, reference, label_key="cell_type")
    assert panel.uns["mnnlab_mapping"]["panel_genes"] == 200
    assert is_predicted_correctly(panel).mean() > 0.9
    classifier = KNeighborsClassifier().fit(reference.obsm["X_mnnet"], reference.obs["cell_type"])
    actual = classifier.predict(panel.obsm["X_mnnet"])
    assert (actual == panel.obs["cell_type"].astype(str)).mean() > 0.85
    with pytest.raises(mnnlab.InputError, match="at least 50 genes"):
        mnnlab.map_query(query[:, :20].copy(), reference)


def assert_same_mapping(actual, expected):
    for key in expected.obsm:
        np.testing.assert_allclose(actual.obsm[key], expected.obsm[key], atol=1e-3)
    np.testing.assert_allclose(
        actual.obs["cell_type_confidence"], expected.obs["cell_type_confidence"], atol=1e-3
    )


@pytest.mark.slow
def test_map_query_result_of_batch_ignores_interleaved_batches(data_without_counts):
    query, reference = data_without_counts
    query = query.copy()
    is_other = (np.arange(query.n_obs) % 2 == 0) & (query.obs["cell_type"] != "type 1")
    query.obs["sample"] = np.where(is_other, "other", "selected")
    alone = query[~is_other].copy()
    mnnlab.map_query(alone, reference, label_key="cell_type")
    mnnlab.map_query(query, reference, label_key="cell_type", batch_key="sample")
    assert "X_umap_of_mnnet" in alone.obsm
    assert_same_mapping(query[~is_other], alone)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::mnnlab.MnnlabWarning")
def test_map_query_maps_each_file_as_batch_with_its_own_genes(data_with_counts, tmp_path):
    query, reference = data_with_counts
    parts = {"complete": query[:200].copy(), "incomplete": query[200:, 400:].copy()}
    for name, part in parts.items():
        part.write_h5ad(tmp_path / f"{name}.h5ad")
        mnnlab.map_query(part, reference, label_key="cell_type")
    joined = mnnlab.read(tmp_path, batch_key="sample")
    mnnlab.map_query(joined, reference, label_key="cell_type")
    for name, part in parts.items():
        assert_same_mapping(joined[joined.obs["sample"] == name], part)
    step = mnnlab.get_history(joined).iloc[-1]
    assert step["arguments"]["batch_key"] == "sample"
    assert step["details"]["n_batches"] == 2


@pytest.mark.slow
def test_map_query_names_batches_that_are_too_small_to_align(data_with_counts):
    query, reference = data_with_counts
    query = query.copy()
    query.obs["sample"] = np.repeat(["one cell", "few cells", "rest"], [1, 4, 395])
    with pytest.warns(mnnlab.MnnlabWarning, match="2 of 3 batches .'few cells', 'one cell'"):
        mnnlab.map_query(query, reference, label_key="cell_type", batch_key="sample")
    assert query.obs["cell_type_confidence"].between(0, 1).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::mnnlab.MnnlabWarning")
@pytest.mark.parametrize("is_mixture", [True, False])
def test_map_query_centers_unpaired_query_only_if_expression_agrees(
    data_with_counts, monkeypatch, is_mixture
):
    """Without pairs, a displaced mixture must be centered, and a sorted type must not be."""
    query, reference = data_with_counts
    labels = query.obs["cell_type"]
    query = query[labels != "type 3" if is_mixture else labels == "type 2"].copy()
    monkeypatch.setattr(query_alignment, "fit_network", lambda *args, **kwargs: None)
    project_batches = map_query_module.project_batches

    def project_with_displacement(*args):
        (batch,) = project_batches(*args)
        displacement = 4 * batch.inputs[query.obs["cell_type"] == "type 2"].mean(axis=0)
        return [batch._replace(inputs=batch.inputs + is_mixture * displacement)]

    monkeypatch.setattr(map_query_module, "project_batches", project_with_displacement)
    mnnlab.map_query(query, reference, label_key="cell_type")
    assert is_predicted_correctly(query).mean() > 0.9


@pytest.mark.slow
def test_map_query_labels_real_query_that_is_larger_than_reference():
    adata = mnnlab.read(get_dataset_path("cortex_interneurons.h5ad"))
    is_query = adata.obs["batch"] == "Tasic_SMARTer"
    query = adata[is_query].copy()
    reference = adata[~is_query].copy()
    with pytest.warns(mnnlab.MnnlabWarning, match="only one batch"):
        mnnlab.integrate(reference, batch_key="batch")
    mnnlab.map_query(query, reference, label_key="cell_type")
    assert is_predicted_correctly(query).mean() > 0.85


def test_new_populations_distinguishes_doubted_from_novel_groups():
    obs = pd.DataFrame(
        {
            "cluster": ["known"] * 2 + ["state"] * 2 + ["novel"] * 2,
            "type_predicted": pd.Categorical(["T"] * 6),
            "type_confidence": [0.9, 0.4, 0.3, 0.2, 0.05, 0.01],
        },
        index=list("abcdef"),
    )
    table = mnnlab.new_populations(AnnData(obs=obs), label_key="type", group_key="cluster")
    assert table["group"].tolist() == ["novel", "state", "known"]
    assert table["new"].tolist() == [True, False, False]
    assert table["doubted_share"].tolist() == [1, 1, 0.5]


@pytest.mark.slow
def test_plot_mapping_draws_doubted_cells_black_in_query_panel_only(data_without_counts):
    query, reference = data_without_counts
    query = query.copy()
    mnnlab.map_query(query, reference, label_key="cell_type")
    figure = mnnlab.pl.mapping(query, reference, colour="cell_type")
    images = [axes.images[0].get_array()[..., :3] for axes in figure.axes]
    has_black = [(image == 0).all(axis=2).any() for image in images]
    assert has_black == [False, True]
    assert "?" in {text.get_text() for text in figure.axes[1].texts}
