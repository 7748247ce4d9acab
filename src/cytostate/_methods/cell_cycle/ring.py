"""Fit a circle or ellipse to an embedding, and project cells on it."""

from dataclasses import dataclass

import numpy as np

from cytostate._numerics.blocks import Array

DISTANCE_UNIT = 1000  # the published thresholds are on this scale
_PRATT_INVERSE = np.array([[0, 0, 0, -0.5], [0, 1, 0, 0], [0, 0, 1, 0], [-0.5, 0, 0, 0]])
_CHUNK_SIZE = 2**14


@dataclass(frozen=True)
class Ring:
    """Axis-aligned ellipse; a circle if both radii are equal."""

    center_x: float
    center_y: float
    radius: float
    radius_y: float

    def project_points(self, points: Array) -> tuple[Array, Array]:
        """Return the angle of the nearest ring point and the distance x `DISTANCE_UNIT`, for `points` (n, 2)."""
        angles, distances = np.empty(len(points)), np.empty(len(points))
        for start in range(0, len(points), _CHUNK_SIZE):
            rows = slice(start, start + _CHUNK_SIZE)
            x, y = points[rows].T.astype(np.float64, order="C") - [[self.center_x], [self.center_y]]
            if self.radius == self.radius_y:
                angles[rows], residuals = np.arctan2(y, x), np.abs(np.sqrt(x * x + y * y) - self.radius)
            else:
                angles[rows] = angle = _project_on_ellipse(x, y, self.radius, self.radius_y)
                residuals = np.hypot(x - self.radius * np.cos(angle), y - self.radius_y * np.sin(angle))
            distances[rows] = DISTANCE_UNIT * residuals
        return angles, distances


def fit_ring(points: Array, *, ellipse: bool = False) -> Ring:
    """Fit a circle to centred `points` (n, 2) (Pratt 1987). With `ellipse`, first scale both axes to equal range."""
    aspect_ratio = 1.0
    if ellipse:
        width, height = np.ptp(np.percentile(points, [2.5, 97.5], axis=0, method="hazen"), axis=0)
        aspect_ratio = float(width / height) if width > 0 and height > 0 else 1.0
    moments = np.zeros((4, 4))
    for start in range(0, len(points), _CHUNK_SIZE):
        x, y = points[start : start + _CHUNK_SIZE].T.astype(np.float64, order="C") * [[1], [aspect_ratio]]
        terms = np.stack([x * x + y * y, x, y, np.ones(len(x))])
        moments += terms @ terms.T
    values, vectors = np.linalg.eig(_PRATT_INVERSE @ moments)
    a, b, c, e = vectors[:, np.argsort(values.real)[1]].real  # exactly one eigenvalue is negative
    a = np.copysign(max(abs(a), 1e-9), a)  # a straight line becomes a very large circle
    radius = float(np.sqrt(abs(b * b + c * c - 4 * a * e)) / abs(2 * a))
    return Ring(-b / (2 * a), -c / (2 * a) / aspect_ratio, radius, radius / aspect_ratio)


def _project_on_ellipse(x: Array, y: Array, a: float, b: float) -> Array:
    """Return the angle of the nearest ellipse point by bisection; the distance is unimodal within a quadrant."""
    angle, step = np.full(len(x), np.pi / 4), np.pi / 8
    for _ in range(28):
        sin, cos = np.sin(angle), np.cos(angle)
        angle += np.copysign(step, (a * a - b * b) * sin * cos - a * np.abs(x) * sin + b * np.abs(y) * cos)
        step /= 2
    return np.arctan2(np.copysign(np.sin(angle), y), np.copysign(np.cos(angle), x))
