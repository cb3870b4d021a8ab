"""PyDESeq2's per-gene fits, vectorized over genes. Its other steps are inherited unchanged."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from pydeseq2.dds import DeseqDataSet
from pydeseq2.default_inference import DefaultInference
from scipy.special import digamma, ndtr

from mnnlab.core.weighted_fit import WeightedFit

_MAX_ITERATIONS = 60
_STEP_TOLERANCE = 1e-4  # on the log scale
_GRADIENT_TOLERANCE = 1e-5  # below this, PyDESeq2's optimizer stays at its starting point
# DESeq2 fits the trend to the genes whose dispersion, divided by the trend, is in this range.
_TREND_RATIO_RANGE = (1e-4, 15)


class VectorizedDataSet(DeseqDataSet):
    """A `DeseqDataSet` with a faster dispersion trend, for `deseq2()` only and not for `vst()`."""

    def fit_dispersion_trend(self) -> None:
        """Fit the parametric trend. PyDESeq2 loops over genes here, which dominates the runtime."""
        is_detected = self.var["non_zero"]
        all_means = pd.Series(self.layers["normed_counts"].mean(axis=0), self.var_names)
        means = all_means[is_detected]
        dispersions = self.var["genewise_dispersions"][is_detected]
        coefficients = np.ones(2)
        for _ in range(_MAX_ITERATIONS):
            previous_coefficients = coefficients
            coefficients, trend, is_converged = self.inference.dispersion_trend_gamma_glm(
                1 / means, dispersions
            )
            if not is_converged or coefficients.min() <= 1e-10:
                self.fit_type = "mean"  # PyDESeq2's fallback
                super().fit_dispersion_trend()
                return
            if np.linalg.norm(np.log(coefficients / previous_coefficients)) < 1e-3:
                break
            is_inlier = (dispersions / trend).between(*_TREND_RATIO_RANGE, inclusive="left")
            means = means[is_inlier]
            dispersions = dispersions[is_inlier]
        self.uns["disp_function_type"] = "parametric"
        self.uns["trend_coeffs"] = {"a0": float(coefficients[0]), "a1": float(coefficients[1])}
        self.var["fitted_dispersions"] = self.disp_function(all_means.where(is_detected))


class VectorizedInference(DefaultInference):
    """Inference for all genes at once, with PyDESeq2's method and parameter names.

    Arguments and results are samples × genes. Internally, arrays are genes × samples.
    """

    def lin_reg_mu(
        self, counts: np.ndarray, size_factors: np.ndarray, design_matrix: np.ndarray, min_mu: float
    ) -> np.ndarray:
        """Estimate the means by linear regression of the normalized counts."""
        fitted = design_matrix @ np.linalg.pinv(design_matrix) @ (counts / size_factors[:, None])
        return np.maximum(size_factors[:, None] * fitted, min_mu)

    def irls(
        self,
        counts: np.ndarray,
        size_factors: np.ndarray,
        design_matrix: np.ndarray,
        disp: np.ndarray,
        min_mu: float,
        *_: Any,
        **__: Any,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Fit negative binomial GLMs. Return coefficients, means, leverages and convergence."""
        counts = np.ascontiguousarray(counts.T, float)
        dispersions = np.asarray(disp)[:, None]
        coefficients = np.log(counts / size_factors + 0.1) @ np.linalg.pinv(design_matrix).T
        active = np.arange(len(coefficients))
        for iteration in range(_MAX_ITERATIONS):
            means = size_factors * np.exp(coefficients[active] @ design_matrix.T)
            means = np.maximum(means, min_mu)
            fit = WeightedFit(design_matrix, means / (1 + means * dispersions[active]))
            working_response = np.log(means / size_factors) + counts[active] / means - 1
            steps = fit.solve_coefficients(working_response) - coefficients[active]
            step_sizes = np.abs(steps).max(axis=1)
            # Damping stops the oscillation of a gene that has an outlier.
            damping = np.minimum(1, 3 / (step_sizes + 1e-9)) / (1 + iteration // 15)
            coefficients[active] += steps * damping[:, None]
            active = active[step_sizes > _STEP_TOLERANCE]
            if len(active) == 0:
                break

        means = size_factors * np.exp(coefficients @ design_matrix.T)
        clipped_means = np.maximum(means, min_mu)
        fit = WeightedFit(design_matrix, clipped_means / (1 + clipped_means * dispersions))
        is_converged = ~np.isin(np.arange(len(coefficients)), active)
        return coefficients, means.T, fit.compute_leverages().T, is_converged

    def alpha_mle(
        self,
        counts: np.ndarray,
        design_matrix: np.ndarray,
        mu: np.ndarray,
        alpha_hat: np.ndarray,
        min_disp: float,
        max_disp: float,
        prior_disp_var: float | None = None,
        cr_reg: bool = True,
        prior_reg: bool = False,
        *_: Any,
        **__: Any,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Estimate dispersions, with the Cox–Reid adjustment and a prior if requested."""
        counts = np.ascontiguousarray(counts.T, float)
        mu = np.ascontiguousarray(mu.T, float)
        initial_values = np.log(np.asarray(alpha_hat, float))

        def compute_gradients(log_dispersions: np.ndarray, genes: np.ndarray) -> np.ndarray:
            """Differentiate the negative log likelihood of `genes` by their log dispersions."""
            observed = counts[genes]
            means = mu[genes]
            sizes = np.exp(-log_dispersions)[:, None]
            terms = digamma(observed + sizes) - digamma(sizes) - np.log1p(means / sizes)
            gradients = (sizes * (terms + (means - observed) / (means + sizes))).sum(axis=1)
            if cr_reg:
                fit = WeightedFit(design_matrix, means * sizes / (means + sizes))
                gradients -= (fit.compute_leverages() * means / (means + sizes)).sum(axis=1) / 2
            if prior_reg:
                gradients += (log_dispersions - initial_values[genes]) / (prior_disp_var or 1)
            return gradients

        log_dispersions = _minimize_regula_falsi(
            compute_gradients, initial_values, np.log(min_disp), np.log(max_disp)
        )
        return np.exp(log_dispersions), np.ones(len(initial_values), bool)

    def wald_test(
        self,
        design_matrix: np.ndarray,
        disp: np.ndarray,
        lfc: np.ndarray,
        mu: np.ndarray,
        *_: Any,
        **__: Any,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Test the last coefficient against 0. Return p-values, statistics and standard errors."""
        fit = WeightedFit(design_matrix, mu.T / (1 + mu.T * disp[:, None]))
        standard_errors = np.sqrt(fit.covariance[:, -1, -1])
        statistics = lfc[:, -1] / standard_errors
        return 2 * ndtr(-np.abs(statistics)), statistics, standard_errors


def _minimize_regula_falsi(
    compute_gradients: Callable[[np.ndarray, np.ndarray], np.ndarray],
    initial_values: np.ndarray,
    lower_bound: float,
    upper_bound: float,
) -> np.ndarray:
    """Find the local minimum nearest to `initial_values` for many scalar functions at once.

    `compute_gradients(points, indices)` differentiates the functions at `indices`. Steps double
    until the gradient changes sign, and regula falsi then narrows the bracket.
    """
    points = initial_values.clip(lower_bound, upper_bound)
    gradients = compute_gradients(points, np.arange(len(points)))
    # The previous point, or the opposite end once there is a bracket.
    endpoints = points.copy()
    endpoint_gradients = gradients.copy()
    step_sizes = np.full(len(points), 0.5)
    active = np.flatnonzero(np.abs(gradients) > _GRADIENT_TOLERANCE)
    for _ in range(_MAX_ITERATIONS):
        if len(active) == 0:
            break
        point = points[active]
        gradient = gradients[active]
        endpoint = endpoints[active]
        endpoint_gradient = endpoint_gradients[active]

        is_bracketed = gradient * endpoint_gradient < 0
        gradient_change = np.where(is_bracketed, gradient - endpoint_gradient, 1)
        secant_step = gradient * (point - endpoint) / gradient_change
        step = np.where(is_bracketed, secant_step, np.sign(gradient) * step_sizes[active])
        next_point = (point - step).clip(lower_bound, upper_bound)
        next_gradient = compute_gradients(next_point, active)

        # The Illinois rule halves the gradient of a retained endpoint, or convergence would be
        # slow and one-sided.
        is_retained = is_bracketed & (next_gradient * gradient > 0)
        endpoints[active] = np.where(is_retained, endpoint, point)
        endpoint_gradients[active] = np.where(is_retained, endpoint_gradient / 2, gradient)
        points[active] = next_point
        gradients[active] = next_gradient
        step_sizes[active] *= 2
        has_moved = np.abs(next_point - point) > 10 * _STEP_TOLERANCE
        active = active[has_moved & (np.abs(next_gradient) > _GRADIENT_TOLERANCE)]
    return points
