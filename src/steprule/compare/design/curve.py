"""A lopsided parabola through an entrant's runs near one point, with each seed's effect removed."""

import numpy as np

# The curve misses a run by about this share of its height above the best, and by more at each unit of distance.
MISFIT, MISFIT_PER_DISTANCE = 0.1, 0.35
# In units of a typical height: the noise levels that are tried, and the size expected of a slope or a bend.
_NOISE_LEVELS = np.geomspace(1e-6, 5, 24)
_SLOPE_AND_BEND = 10.0
# The size expected of lopsidedness, and of one setting's effect on another, as shares of the bends.
_SKEW, _CROSS = 0.6, 1.5


class Curve:
    """`offsets` are the runs' points less the point of interest. Runs with the same seed share a number in `groups`.

    `scale` is a typical height of a mistuned run above the best. A run counts for less the higher it lies, so the fit
    is local where noise is low, and broad where it is high.
    """

    def __init__(self, offsets: np.ndarray, losses: np.ndarray, groups: np.ndarray, scale: float) -> None:
        settings = offsets.shape[1]
        self._scale = scale
        self._pairs = np.nonzero(np.tri(settings, k=-1))
        terms = self._terms(offsets)
        members = (groups[:, None] == np.unique(groups)).astype(float)
        heights = np.minimum(heights_in_groups(losses, groups), 1e6 * scale) / scale
        misfit = MISFIT + MISFIT_PER_DISTANCE * np.linalg.norm(offsets, axis=1)
        self._fit(terms, heights, members, misfit * heights, np.ones(settings))
        # Once more, knowing the bends, and how far up the curve each seed's best run lies.
        fitted = terms @ self._coefficients
        bends = np.maximum(self._coefficients[settings : 2 * settings], 1)
        self._fit(terms, heights, members, misfit * np.maximum(heights, fitted - fitted.min()), bends)

    def rise(self, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The loss at each offset less that at the point of interest, and its standard error."""
        terms = self._terms(offsets)
        variances = np.maximum(((terms @ self._covariance) * terms).sum(axis=1), 0)
        return self._scale * (terms @ self._coefficients), self._scale * np.sqrt(variances)

    def _terms(self, offsets: np.ndarray) -> np.ndarray:
        first, second = self._pairs
        return np.hstack([offsets, offsets**2, offsets * np.abs(offsets), offsets[:, first] * offsets[:, second]])

    def _fit(
        self, terms: np.ndarray, heights: np.ndarray, members: np.ndarray, misfits: np.ndarray, bends: np.ndarray
    ) -> None:
        """Weighted least squares at every noise level at once. The level that explains the runs best is kept."""
        crossed = np.sqrt(bends[self._pairs[0]] * bends[self._pairs[1]])
        sizes = np.concatenate([np.full(2 * len(bends), _SLOPE_AND_BEND), _SKEW * bends, _CROSS * crossed])
        weights = 1 / (_NOISE_LEVELS[:, None] ** 2 + misfits**2)
        seed_weights = weights @ members
        table = np.column_stack([terms, heights])
        seed_means = members.T @ (weights[:, :, None] * table) / seed_weights[:, :, None]
        centred = table - members @ seed_means
        products = centred.mT @ (weights[:, :, None] * centred)
        precisions = products[:, :-1, :-1] + np.diag(sizes**-2)
        coefficients = np.linalg.solve(precisions, products[:, :-1, -1:])[..., 0]
        # Minus twice the log of each level's marginal likelihood.
        deviances = products[:, -1, -1] - (coefficients * products[:, :-1, -1]).sum(axis=1)
        deviances += np.linalg.slogdet(precisions)[1] + np.log(seed_weights).sum(axis=1) - np.log(weights).sum(axis=1)
        # Few runs cannot tell low noise from none, so the highest level that does nearly as well is taken.
        level = np.flatnonzero(deviances <= deviances.min() + 1)[-1]
        self.noise = float(self._scale * _NOISE_LEVELS[level])
        self._coefficients, self._covariance = coefficients[level], np.linalg.inv(precisions[level])


def heights_in_groups(losses: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each loss less the lowest with the same seed."""
    return losses - np.where(groups[:, None] == groups, losses, np.inf).min(axis=1)
