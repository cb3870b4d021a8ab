"""The design matrix of one comparison."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from mnnlab.conditions.columns import is_continuous
from mnnlab.conditions.comparisons import Comparison
from mnnlab.conditions.samples import SampleDesign
from mnnlab.data.history import record_details
from mnnlab.errors import InputError, format_names

# The range of a batch's fraction across samples. A smaller one means that the samples were
# multiplexed and spread over the batches, as over the lanes of one pool.
_MIN_BATCH_FRACTION_RANGE = 0.5


class UntestableError(InputError):
    """The samples cannot test a comparison. `cause` is one sentence without its full stop."""

    def __init__(self, cause: str, remedy: str = "", parameter: str | None = None) -> None:
        super().__init__(f"{cause}. {remedy}".rstrip(), parameter=parameter)
        self.cause = cause


class Model(NamedTuple):
    """A full-rank linear model of the replicates that take part in a comparison."""

    matrix: pd.DataFrame
    """The design matrix, with a row per replicate. The tested columns are last."""
    arms: pd.Series
    """Each replicate's condition, or its combination of condition and interaction level."""
    batch_keys: list[str]
    """The batch columns that the model accounts for."""
    n_tested: int
    effect_unit: float
    """The change in a continuous condition per unit of the last column. Otherwise 1."""

    @property
    def residual_df(self) -> int:
        return len(self.matrix) - self.matrix.shape[1]

    @property
    def is_replicated(self) -> bool:
        return self.residual_df > 0 and self.arms.value_counts().min() > 1


class _Effects(NamedTuple):
    """The columns of a design matrix that encode the condition."""

    main: np.ndarray
    """The intercept, and the main effects if an interaction is tested."""
    tested: np.ndarray
    arms: pd.Series
    unit: float

    def build_matrix(self, nuisance_terms: Iterable[np.ndarray]) -> np.ndarray:
        """Stack the independent columns of `nuisance_terms` and `main`, and then `tested`."""
        return np.hstack([_select_independent_columns([*nuisance_terms, self.main]), self.tested])

    def count_columns(self, nuisance_terms: Iterable[np.ndarray]) -> int:
        return self.build_matrix(nuisance_terms).shape[1]

    def is_estimable(self, nuisance_terms: Iterable[np.ndarray]) -> bool:
        matrix = self.build_matrix(nuisance_terms)
        return np.linalg.matrix_rank(matrix) == matrix.shape[1]


def build_model(
    design: SampleDesign,
    comparison: Comparison | None,
    is_usable: np.ndarray | bool = True,
    batch_keys: Sequence[str] | None = None,
) -> Model:
    """Build the model of `comparison`, or of all conditions at once if it is `None`.

    `is_usable` is a mask of replicates. Every column in `batch_keys` is required; by default, each
    batch column is included if it can be estimated. Raises `UntestableError` if the replicates
    cannot estimate the effect.
    """
    is_included = pd.Series(is_usable, design.conditions.index)
    if comparison and not design.is_continuous:
        is_included &= design.conditions.isin([comparison.treated, comparison.control])
    if comparison and comparison.interaction_levels and design.interaction is not None:
        is_included &= design.interaction.isin(comparison.interaction_levels)
    effects = _encode_effects(design, comparison, is_included)
    arms = effects.arms
    terms = {key: _encode_column(values[is_included]) for key, values in design.covariates.items()}
    _validate_estimable(effects, terms)

    for key in design.batch_fractions if batch_keys is None else batch_keys:
        fractions = design.batch_fractions[key][is_included]
        is_varying = fractions.max() - fractions.min() >= _MIN_BATCH_FRACTION_RANGE
        if not is_varying.any():
            continue
        extended_terms = terms | {key: fractions.loc[:, is_varying].to_numpy()}
        columns = extended_terms.values()
        if effects.is_estimable(columns) and effects.count_columns(columns) < len(arms):
            terms = extended_terms
        elif batch_keys is not None:
            raise UntestableError(f"The condition cannot be told from {key!r}")

    is_saturated = effects.count_columns(terms.values()) >= len(arms) > effects.count_columns([])
    if is_saturated and arms.value_counts().min() > 1:
        raise UntestableError(
            f"{len(arms)} samples leave no replicate once {format_names(terms)} is accounted for",
            "Use fewer covariates.",
            "covariates",
        )
    # WeightedFit is fastest if the factor with the most levels comes first.
    nuisance_terms = sorted(terms.values(), key=lambda term: -term.shape[1])
    return Model(
        matrix=pd.DataFrame(effects.build_matrix(nuisance_terms), arms.index).rename(columns=str),
        arms=arms,
        batch_keys=[key for key in terms if key in design.batch_fractions],
        n_tested=effects.tested.shape[1],
        effect_unit=effects.unit,
    )


def require_model(design: SampleDesign, comparison: Comparison | None) -> Model:
    """Build the model of all replicates, or raise `InputError`, the type that users are shown."""
    try:
        return build_model(design, comparison)
    except UntestableError as error:
        raise InputError(str(error), parameter=error.parameter) from None


def is_confounded(design: SampleDesign, model: Model, batch_key: str) -> bool:
    """Return whether the batches of `batch_key` span the last tested column of `model`."""
    tested_column = model.matrix.iloc[:, -1:].to_numpy()
    fractions = design.batch_fractions[batch_key].loc[model.matrix.index].to_numpy()
    batch_rank = _select_independent_columns([fractions]).shape[1]
    return _select_independent_columns([fractions, tested_column]).shape[1] == batch_rank


def _validate_estimable(effects: _Effects, covariate_terms: dict[str, np.ndarray]) -> None:
    if not effects.is_estimable([]):
        raise UntestableError(
            "The samples do not differ in what is compared", "Name another column.", "condition_key"
        )
    if effects.is_estimable(covariate_terms.values()):
        return
    confounded_keys = [
        key for key, term in covariate_terms.items() if not effects.is_estimable([term])
    ]
    raise UntestableError(
        f"The covariate {format_names(confounded_keys[:1] or covariate_terms)} fixes the condition "
        "of every sample, so the two cannot be told apart",
        "Leave it out of covariates.",
        "covariates",
    )


def _encode_effects(
    design: SampleDesign, comparison: Comparison | None, is_included: pd.Series
) -> _Effects:
    conditions = design.conditions[is_included]
    intercept = np.ones((len(conditions), 1))
    arms = pd.Series("all samples", conditions.index) if design.is_continuous else conditions
    if comparison is None:
        return _Effects(intercept, _encode_column(conditions)[:, 1:], arms, 1.0)

    if design.is_continuous:
        treatment = _encode_column(conditions)
        unit = float(conditions.std())
    else:
        treatment = (conditions == comparison.treated).to_numpy(float)[:, None]
        unit = 1.0
    if not comparison.interaction_levels or design.interaction is None:
        return _Effects(intercept, treatment, arms, unit)

    levels = design.interaction[is_included]
    level_indicator = (levels == comparison.interaction_levels[0]).to_numpy(float)[:, None]
    main_effects = np.hstack([intercept, level_indicator, treatment])
    return _Effects(main_effects, level_indicator * treatment, arms + ", " + levels, unit)


def _encode_column(values: pd.Series) -> np.ndarray:
    """Encode continuous `values` as one standardized column, and categorical ones as one-hot."""
    if is_continuous(values):
        standardized = (values - values.mean()) / (values.std() or 1)
        return standardized.fillna(0).to_numpy()[:, None]
    return pd.get_dummies(values).to_numpy(float)


def _select_independent_columns(blocks: list[np.ndarray]) -> np.ndarray:
    """Stack `blocks`, and keep each column that is linearly independent of the earlier ones."""
    matrix = np.hstack(blocks)
    basis = np.zeros((0, len(matrix)))
    selected_indices = []
    for index, column in enumerate(matrix.T):
        residual = column - basis.T @ (basis @ column)
        norm = np.linalg.norm(residual)
        if norm > 1e-6:
            basis = np.vstack([basis, residual / norm])
            selected_indices.append(index)
    return matrix[:, selected_indices]


def record_models(design: SampleDesign, models: Sequence[Model]) -> None:
    """Record the formula of `models`, which ends with the condition, and their replicate count."""
    effect = str(design.conditions.name)
    if design.interaction is not None:
        effect = f"{design.interaction.name} * {effect}"
    batch_keys = dict.fromkeys(key for model in models for key in model.batch_keys)
    record_details(
        formula="~ " + " + ".join([*design.covariates, *batch_keys, effect]),
        n_samples=len({name for model in models for name in model.arms.index}),
    )
