"""`new_populations` names the markers of a large query from a sample of its cells."""

import numpy as np
import pandas as pd
from anndata import AnnData

import mnnlab


def test_new_populations_finds_the_markers_of_a_rare_group_in_a_large_query(rng):
    groups = np.repeat(["common", "rare"], [60_000, 6])
    counts = rng.poisson(2, (len(groups), 5)).astype(np.float32)
    counts[:, 0] = 30 * (groups == "rare")
    obs = pd.DataFrame({"group": groups, "type_predicted": "T cell", "type_confidence": 0.9})
    query = AnnData(counts, obs.rename(index=str), pd.DataFrame(index=list("ABCDE")))
    table = mnnlab.new_populations(query, label_key="type", group_key="group").set_index("group")
    assert table.loc["rare", "markers"] == "A"
    assert table.loc["common", "cells"] == 60_000
    assert (query.obs["group"] == groups).all()
