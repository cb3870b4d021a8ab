"""Groups that are one cell type split by condition, and types that really change."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

import mnnlab
from tests.helpers import get_dataset_path

DESIGN = {"sample_key": "sample", "condition_key": "condition", "group_key": "group"}


@pytest.fixture
def adata():
    """Four types in eight samples. All respond to the treatment, and type 0 in further genes."""
    rng = np.random.default_rng(0)
    samples = np.repeat(range(8), 150)
    types = rng.integers(4, size=len(samples))
    is_treated = samples >= 4
    means = rng.lognormal(0, 1, (4, 200))[types]
    means[is_treated, :20] *= 5
    means[is_treated & (types == 0), 20:30] *= 5
    obs = pd.DataFrame(
        {
            "sample": samples.astype(str),
            "condition": np.where(is_treated, "treated", "control"),
            "group": [f"type {code}" for code in types],
        }
    )
    return AnnData(rng.poisson(means).astype(np.float32), obs.rename(index=str))


def split_groups(adata, names):
    obs = adata.obs
    obs["group"] = obs["group"].mask(
        obs["group"].isin(names), obs["group"] + " " + obs["condition"]
    )


@pytest.mark.parametrize("type_count", [1, 4])
def test_compare_composition_withholds_groups_split_by_condition(adata, type_count):
    names = [f"type {code}" for code in range(type_count)]
    split_groups(adata, names)
    with pytest.warns(mnnlab.MnnlabWarning, match="cannot be interpreted"):
        table = mnnlab.compare_composition(adata, **DESIGN)
    counterparts = table.set_index("group")["counterpart"]
    assert all(counterparts[f"{name} control"] == f"{name} treated" for name in names)
    assert table["p"].isna().sum() == 2 * type_count
    assert not table["significant"].any()
    assert "type 0 treated" in str(mnnlab.show.counterparts(table))


def test_compare_composition_finds_counterparts_along_a_dose(adata):
    split_groups(adata, ["type 0"])
    adata.obs["condition"] = adata.obs["sample"].astype(float) + 0.5
    with pytest.warns(mnnlab.MnnlabWarning, match="type 0 treated"):
        assert not mnnlab.compare_composition(adata, **DESIGN)["significant"].any()


def test_compare_composition_calls_one_type_lost_and_another_gained(adata):
    labels = adata.obs["group"] + " " + adata.obs["condition"]
    adata = adata[~labels.isin(["type 1 treated", "type 2 control"])].copy()
    table = mnnlab.compare_composition(adata, **DESIGN)
    assert set(table.query("significant")["group"]) == {"type 1", "type 2"}
    assert not str(mnnlab.show.counterparts(table))


def test_compare_composition_needs_no_matrix(adata):
    split_groups(adata, ["type 0"])
    assert mnnlab.compare_composition(AnnData(obs=adata.obs), **DESIGN)["p"].notna().all()


def test_compare_composition_calls_blood_progenitors_lost_in_knockouts():
    adata = mnnlab.read(get_dataset_path("embryo_tal1_chimera.h5ad"))
    table = mnnlab.compare_composition(adata, **DESIGN | {"group_key": "cell_type"})
    assert table.set_index("group")["significant"]["Blood progenitors 2"]


def test_sample_shares_has_a_row_per_group_and_sample(adata):
    shares = mnnlab.show.sample_shares(mnnlab.compare_composition(adata, **DESIGN))
    expected = pd.crosstab(adata.obs["sample"], adata.obs["group"], normalize="index")
    actual = shares.pivot(index="sample", columns="group", values="share")
    np.testing.assert_allclose(actual, expected)
    assert set(shares.query("sample == '7'")["condition"]) == {"treated"}
