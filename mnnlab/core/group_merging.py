"""Agglomerative merging of groups of cells whose means differ only by sampling error."""

import numpy as np

MIN_CELLS_TO_MERGE = 50  # with fewer cells, a real difference could go undetected


def merge_similar_groups(
    means: np.ndarray, variances: np.ndarray, sizes: np.ndarray, threshold: float
) -> np.ndarray:
    """Return a code for each group, shared by the groups that were merged.

    `means` and `variances` have shape `(n_groups, n_features)`. The most similar pair is merged
    while the mean squared z-score of its difference is below `threshold`; under the null
    hypothesis it is about 1. A merged group is then compared as a single group.
    """
    means = np.array(means, float)
    variances = np.array(variances, float)
    sizes = np.array(sizes, float)
    codes = np.arange(len(sizes))
    is_mergeable = sizes >= MIN_CELLS_TO_MERGE

    def compute_dissimilarities(group: int) -> np.ndarray:
        squared_errors = variances / sizes[:, None] + variances[group] / sizes[group] + 1e-20
        mean_squared_z = (np.square(means - means[group]) / squared_errors).mean(axis=1)
        mean_squared_z[group] = np.inf
        return np.where(is_mergeable & is_mergeable[group], mean_squared_z, np.inf)

    dissimilarities = np.array([compute_dissimilarities(group) for group in range(len(sizes))])
    while dissimilarities.min() < threshold:
        target, source = divmod(int(dissimilarities.argmin()), len(dissimilarities))
        pair = [target, source]
        for moments in (means, variances):
            moments[target] = np.average(moments[pair], axis=0, weights=sizes[pair])
        sizes[target] += sizes[source]
        codes[codes == source] = target
        is_mergeable[source] = False
        dissimilarities[source] = dissimilarities[:, source] = np.inf
        dissimilarities[target] = dissimilarities[:, target] = compute_dissimilarities(target)
    return codes
