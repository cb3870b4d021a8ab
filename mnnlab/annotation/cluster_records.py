"""The clusterings of an AnnData, as its history records them."""

from dataclasses import dataclass, replace
from typing import Any

from anndata import AnnData

from mnnlab.data.history import Step, load_steps


@dataclass(frozen=True)
class Clustering:
    """The `cluster` call that last wrote the `obs` column `key`."""

    key: str
    step: Step
    names_key: str | None = None
    """The column that last received names for these clusters."""

    @property
    def run_key(self) -> str | None:
        return self.step.arguments["key"]

    @property
    def resolution(self) -> float:
        return self.step.arguments["resolution"]

    @property
    def parent_key(self) -> str | None:
        """The column that `within` named."""
        return next(iter(self.step.arguments["within"] or {}), None)

    @property
    def lineage(self) -> list[str]:
        """The values of `parent_key` that `within` selected."""
        return self.step.arguments["within"][self.parent_key] if self.parent_key else []

    @property
    def is_nested(self) -> bool:
        """Whether these are subclusters of another column, which they left as it was."""
        return self.parent_key not in (None, self.key)

    @property
    def lineage_key(self) -> str:
        return get_lineage_key(self.key)

    @property
    def embedding_key(self) -> str:
        """The `obsm` key. It has no prefix "X_", since tools take those to cover all cells."""
        return self.lineage_key

    @property
    def details(self) -> dict[str, Any]:
        return self.step.details


def get_lineage_key(cluster_key: str) -> str:
    """Return the `obs` key of the subclusters alone, which is missing outside their lineage."""
    return f"{cluster_key}_lineage"


def get_naming_keys(step: Step) -> tuple[str, str] | None:
    """Return the column of clusters and the column of names, if `step` named clusters."""
    if step.name in ("annotate", "rename_clusters"):
        return step.arguments["cluster_key"], step.arguments["key_added"]
    if step.name == "cluster" and "names_key" in step.details:
        return step.arguments["key_added"], step.details["names_key"]
    return None


def list_clusterings(adata: AnnData) -> list[Clustering]:
    """List the clusterings whose column is still in `adata.obs`, oldest first."""
    clusterings: dict[str, Clustering] = {}
    for step in load_steps(adata):
        if step.name == "cluster":
            key = step.arguments["key_added"]
            clustering = Clustering(key, step)
            replaced = clusterings.pop(key, None)
            if replaced and clustering.parent_key == key:
                clustering = replace(clustering, names_key=replaced.names_key)
            clusterings[key] = clustering
        keys = get_naming_keys(step)
        if keys and keys[0] in clusterings and keys[1] in adata.obs:
            clusterings[keys[0]] = replace(clusterings[keys[0]], names_key=keys[1])
    return [clustering for key, clustering in clusterings.items() if key in adata.obs]


def find_clustering(adata: AnnData, key: str) -> Clustering | None:
    """Find the clustering in `adata.obs[key]`. It is `None` if another tool wrote that column."""
    return next((item for item in list_clusterings(adata) if item.key == key), None)
