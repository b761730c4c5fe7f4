"""A Gaussian process with a Matérn 5/2 kernel, which takes one more trial without starting over."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, optimize, special

from autotune.search.samplers.encoding import Codes, Encoding, Floats

CAPACITY = 256  # trials
NOISE, MIN_NOISE = 0.01, 1e-4  # variances, of a target whose own is 1
PRIOR_SIGMA = 1.5
FIT_STEPS = 12
BLOCK = 1024  # candidates at a time, so that what is in between stays in the cache


class Kernel:
    """A weight for each group of features, a signal variance and a noise variance."""

    def __init__(self, encoding: Encoding) -> None:
        self._encoding = encoding
        self._prior = np.log(np.append(encoding.priors, [1.0, NOISE]))
        self._logs = self._prior

    @property
    def signal(self) -> float:
        return float(np.exp(self._logs[-2]))

    @property
    def noise(self) -> float:
        return float(np.exp(self._logs[-1])) + MIN_NOISE

    def points_of(self, codes: Codes) -> Floats:
        """The configurations as points, in whose space the kernel depends on distance alone."""
        points: Floats = self._encoding.features(codes) * np.exp(self._logs[self._encoding.group_of] / 2)
        return points

    def between(self, a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
        return _matern(_distances(a, b), self.signal)

    def fit(self, codes: Codes, target: Floats) -> None:
        """Takes a few steps from the last fit towards the likeliest weights."""
        features, group_of, identity = self._encoding.features(codes), self._encoding.group_of, np.eye(len(codes))

        def loss(logs: Floats) -> tuple[float, Floats]:
            signal, noise = np.exp(logs[-2:])
            points = features * np.exp(logs[group_of] / 2)
            r = _distances(points, points)
            covariance = _matern(r, signal)
            factor = linalg.cho_factor(covariance + (noise + MIN_NOISE) * identity, lower=True)
            inverse = linalg.cho_solve(factor, identity)
            alpha = inverse @ target
            by_entry = (inverse - np.outer(alpha, alpha)) / 2
            by_square = by_entry * (-5 / 6 * signal) * (1 + r) * np.exp(-r)
            by_feature = 2 * (by_square.sum(1) @ points**2 - (points * (by_square @ points)).sum(0))
            by_group = np.bincount(group_of, by_feature, len(logs) - 2)
            gradient = np.append(by_group, [(by_entry * covariance).sum(), noise * np.trace(by_entry)])
            off = (logs - self._prior) / PRIOR_SIGMA
            return (target @ alpha + off @ off) / 2 + np.log(np.diag(factor[0])).sum(), gradient + off / PRIOR_SIGMA

        bounds = optimize.Bounds(self._prior - 4 * PRIOR_SIGMA, self._prior + 3 * PRIOR_SIGMA)
        options = {"maxiter": FIT_STEPS}
        self._logs = optimize.minimize(loss, self._logs, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x


class Process:
    """The trials that the model knows of, finished or not. It lasts until the kernel is fitted again."""

    def __init__(self, kernel: Kernel, codes: Codes) -> None:
        self.kernel, self.points = kernel, kernel.points_of(codes)
        self._covariance = kernel.between(self.points, self.points) + kernel.noise * np.eye(len(codes))
        self.factor: Floats = linalg.cholesky(self._covariance, lower=True)

    def add(self, codes: Codes) -> None:
        variance = self.kernel.signal + self.kernel.noise
        for point in self.kernel.points_of(codes):
            cross = self.kernel.between(point[None], self.points)[0]
            row = linalg.solve_triangular(self.factor, cross, lower=True, check_finite=False)
            corner = max(variance - row @ row, MIN_NOISE) ** 0.5
            self.factor = np.block([[self.factor, np.zeros((len(row), 1))], [row, corner]])
            self._covariance = np.block([[self._covariance, cross[:, None]], [cross, variance]])
            self.points = np.vstack([self.points, point])

    def whiten(self, target: Floats) -> tuple[Floats, float]:
        """The target as a pool needs it, and its highest value. A trial in flight (NaN) counts as its prediction."""
        known, filled = ~np.isnan(target), target.copy()
        if not known.all():
            factor = linalg.cho_factor(self._covariance[known][:, known], check_finite=False)
            filled[~known] = self._covariance[~known][:, known] @ linalg.cho_solve(factor, target[known])
        return linalg.solve_triangular(self.factor, filled, lower=True, check_finite=False), float(filled.max())


class Pool:
    """Candidates under a process. Each new trial costs one row, of the factor's inverse times their covariances."""

    def __init__(self, process: Process, codes: Codes) -> None:
        self.codes, self.is_open = codes, np.ones(len(codes), bool)
        self._process, self._count = process, len(process.points)
        self._points = np.empty((len(codes), process.points.shape[1]), np.float32)
        self._rows = np.empty((max(CAPACITY, self._count), len(codes)), np.float32)
        inverse = linalg.solve_triangular(process.factor, np.eye(self._count), lower=True).astype(np.float32)
        trained = process.points.astype(np.float32)
        for start in range(0, len(codes), BLOCK):
            block = slice(start, start + BLOCK)
            self._points[block] = process.kernel.points_of(codes[block])
            self._rows[: self._count, block] = inverse @ process.kernel.between(trained, self._points[block])
        rows = self._rows[: self._count]
        self._variance = process.kernel.signal - np.einsum("ij,ij->j", rows, rows)

    def keep(self, indices: NDArray[np.intp]) -> None:
        rows, self._rows = self._rows, np.empty((len(self._rows), len(indices)), np.float32)
        self._rows[: self._count] = rows[: self._count].take(indices, axis=1)
        self.codes, self.is_open = self.codes[indices], self.is_open[indices]
        self._points, self._variance = self._points[indices], self._variance[indices]

    def improvement(self, whitened: Floats, best: float) -> NDArray[np.float32]:
        """What each candidate is expected to gain over `best`; below zero for one that is closed."""
        process = self._process
        for i in range(self._count, len(process.points)):
            cross = process.kernel.between(process.points[i : i + 1].astype(np.float32), self._points)[0]
            factor = process.factor[i].astype(np.float32)
            self._rows[i] = (cross - factor[:i] @ self._rows[:i]) / factor[i]
            self._variance -= self._rows[i] ** 2
        self._count = len(process.points)
        deviation = np.sqrt(np.maximum(self._variance, 1e-6))
        # Further down, float32 cannot tell candidates apart, and is slow about it.
        z = np.maximum((whitened.astype(np.float32) @ self._rows[: self._count] - best) / deviation, -11)
        gain = deviation * (z * special.ndtr(z) + np.exp(-z * z / 2) * (2 * np.pi) ** -0.5)
        return np.where(self.is_open, gain, np.float32(-1))


def _distances(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """The distances between two sets of points, times the root of 5, as the kernel has them."""
    squares = np.einsum("ij,ij->i", a, a)[:, None] + np.einsum("ij,ij->i", b, b) - (2 * a) @ b.T
    distances: NDArray[Any] = np.sqrt(5 * np.maximum(squares, 0))
    return distances


def _matern(r: NDArray[Any], signal: float) -> NDArray[Any]:
    covariance: NDArray[Any] = signal * (1 + r + r * r / 3) * np.exp(-r)
    return covariance
