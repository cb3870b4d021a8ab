"""A summary of each group's top marker genes."""

import pandas as pd

from mnnlab.data.features import get_display_names


def strongest_markers(tests: pd.DataFrame, n: int = 8) -> pd.DataFrame:
    """Summarize the top upregulated genes of each contrast.

    Parameters
    ----------
    tests
        A table from `find_markers`.
    n
        The number of genes to name for each contrast.

    Returns
    -------
    pandas.DataFrame
        One row per `group` and `versus` that has a significant gene. `raised` and `lowered` count
        those with a positive and a negative fold change, and `strongest` names the first `n`
        raised genes, separated by commas.
    """
    significant = tests[tests["significant"]]
    # The rank statistic `z` can have the opposite sign, so the fold change gives the direction.
    is_raised = significant["log_fold_change"] > 0
    columns = {
        "raised": is_raised,
        "lowered": ~is_raised,
        "strongest": get_display_names(significant).where(is_raised),
    }
    contrasts = [significant["group"], significant["versus"]]
    by_contrast = pd.DataFrame(columns).groupby(contrasts, sort=False)
    return by_contrast.agg(
        {
            "raised": "sum",
            "lowered": "sum",
            "strongest": lambda names: ", ".join(names.dropna()[:n]),
        }
    )
