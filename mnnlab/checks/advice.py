"""State the recommendation of a ranking. The index imports this, so it must not load torch."""

import pandas as pd

from mnnlab.data.runs import get_run_name
from mnnlab.metrics.table import get_baseline_key


def format_advice(ranking: pd.DataFrame) -> str:
    """Say to use the first row of `ranking`, a table of `recommend`, and give its reason."""
    key = ranking.index[0]
    name = "the uncorrected data" if key == get_baseline_key(ranking) else get_run_name(key)
    return f"Use {name}. {ranking['reason'].iloc[0]}"
