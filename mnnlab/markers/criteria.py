"""The thresholds for differential expression, importable without the numerical libraries."""

from pydantic import Field

from mnnlab.schema import StrictModel, validate_model


class DegCriteria(StrictModel):
    min_log_fold_change: float = Field(default=0.25, ge=0)
    """A differential gene's natural-log fold change must be further from 0 than this."""
    max_p_adjusted: float = Field(default=0.05, gt=0, le=1)
    """Its adjusted p must be below this."""
    min_share: float = Field(default=0.1, ge=0, lt=1)
    """It must be detected in over this share of either group."""


def validate_criteria(
    min_log_fold_change: float, max_p_adjusted: float, min_share: float
) -> DegCriteria:
    """Build the criteria, or raise `InputError` for a value that is out of range."""
    values = {
        "min_log_fold_change": min_log_fold_change,
        "max_p_adjusted": max_p_adjusted,
        "min_share": min_share,
    }
    return validate_model(DegCriteria, values, "DEG criterion")
