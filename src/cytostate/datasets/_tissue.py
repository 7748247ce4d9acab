"""Simulate a multiplexed image of tumour tissue."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from cytostate._api import public_function
from cytostate._domain.coordinates import MICROMETRES, READ_CELLS, SAMPLE, SPATIAL
from cytostate._errors import InputError
from cytostate._messages import format_items
from cytostate._numerics.blocks import Array
from cytostate._validation import check_count

_SPACING = 10  # mean cell spacing in micrometres
_LINEAGES = ("epithelial", "immune", "stromal")
_STATES = ("arrested", "non-proliferative", "proliferative")
_CYCLES = ("coherent", "skewed", "non-canonical")
_CYCLE_PEAKS = {
    "CDT1": 0.15,
    "CyclinD1": 0.25,
    "CyclinE1": 0.45,
    "pRB": 0.6,
    "CyclinA2": 0.72,
    "Geminin": 0.8,
    "CyclinB1": 0.9,
}
_NOISE = 0.3  # standard deviation in log2 units


@public_function
def tissue(
    n_cells: int = 6000,
    *,
    n_samples: int = 3,
    cycles: Sequence[str] | None = None,
    rng: int | np.random.Generator | None = 0,
) -> AnnData:
    """Simulate segmented cells of a multiplexed image: tumour nests in stroma, with patches of cycling cells.

    Parameters
    ----------
    n_cells
        The number of cells in all samples together.
    n_samples
        The number of samples. Each is a square with its own origin, and later ones proliferate more.
    cycles
        The cell cycle of each sample: `"coherent"`; `"skewed"`, where most cycling cells accumulate in G1; or
        `"non-canonical"`, where each marker of a cell is out of step with the others. By default all are coherent.

    Returns
    -------
    Raw intensities of 20 markers in `.X`: DNA, lineage markers, the five of the proliferation index, and a cell-cycle
    panel whose peaks (in cycles) are in `.var["true_peak"]`. Micrometres in `.obsm["spatial"]`. In `.obs`: `sample`,
    `Area`, `Solidity`, and the truth: `true_lineage`, `true_state` and `true_phase`, which lies in [0, 1) for
    proliferative cells and is NaN for the others. Only epithelial cells cycle or arrest.

    Examples
    --------
    >>> import cytostate as cs
    >>> cs.datasets.tissue(1000).shape
    (1000, 20)
    """
    n_cells = check_count("n_cells", n_cells)
    n_samples = check_count("n_samples", n_samples, maximum=n_cells, reason=f"there are only {n_cells} cells")
    cycles = ["coherent"] * n_samples if cycles is None else list(cycles)
    if len(cycles) != n_samples or not set(cycles) <= set(_CYCLES):
        raise InputError(
            f"cycles needs one of {format_items(_CYCLES)} for each of {n_samples} samples; got {format_items(cycles)}."
        )
    rng = np.random.default_rng(rng)
    sizes = np.diff(np.arange(n_samples + 1) * n_cells // n_samples)
    proliferation_shifts = np.linspace(-0.4, 0.4, n_samples) if n_samples > 1 else np.zeros(1)
    samples = [
        _simulate_sample(size, proliferation_shift, rng)
        for size, proliferation_shift in zip(sizes, proliferation_shifts, strict=True)
    ]
    coordinates, lineage, state = map(np.concatenate, zip(*samples, strict=True))
    phase = np.where(state == 2, rng.random(n_cells, dtype=np.float32), np.float32(np.nan))
    skewed, disordered = (np.repeat(np.equal(cycles, kind), sizes) for kind in _CYCLES[1:])
    phase[skewed] = (0.3 + 4 * (phase[skewed] - 0.5) ** 3) % 1
    levels = _simulate_log_levels(lineage, state, phase, disordered, rng)
    intensity = rng.standard_normal((n_cells, len(levels)), dtype=np.float32) * _NOISE
    intensity += np.array(list(levels.values()), dtype=np.float32).T
    intensity += np.resize(np.array([9, 8, 9.5, 8.5], np.float32), len(levels))  # log2 background per channel
    obs = {
        SAMPLE: pd.Categorical.from_codes(
            np.arange(n_samples).repeat(sizes), [f"sample_{i + 1}" for i in range(n_samples)]
        ),
        "Area": rng.lognormal(np.log(60), 0.25, n_cells).astype(np.float32),
        "Solidity": (1 - rng.exponential(0.04, n_cells).clip(max=0.9)).astype(np.float32),
        "true_lineage": pd.Categorical.from_codes(lineage, _LINEAGES),
        "true_state": pd.Categorical.from_codes(state, _STATES, ordered=True),
        "true_phase": phase,
    }
    return AnnData(
        np.exp2(intensity, out=intensity),
        obs=pd.DataFrame(obs, index=[f"cell_{i}" for i in range(n_cells)]),
        var=pd.DataFrame({"true_peak": pd.Series(_CYCLE_PEAKS)}, index=list(levels)),
        obsm={SPATIAL: coordinates},
        uns={READ_CELLS: {"unit": MICROMETRES}},
    )


def _simulate_sample(n_cells: int, proliferation_shift: float, rng: np.random.Generator) -> tuple[Array, Array, Array]:
    """Return coordinates, lineage codes and state codes. Proliferation follows a short- and a long-range field."""
    coordinates = rng.random((n_cells, 2)) * np.sqrt(n_cells) * _SPACING
    tumour = _simulate_gaussian_field(coordinates, 40, rng) + 0.3 * rng.standard_normal(n_cells) > -0.4
    lineage = np.where(tumour, 0, rng.integers(1, 3, n_cells))
    proliferation_score = (
        _simulate_gaussian_field(coordinates, 10, rng)
        + 0.7 * _simulate_gaussian_field(coordinates, 70, rng)
        + 0.5 * rng.standard_normal(n_cells)
        + proliferation_shift
    )
    resting = np.where(rng.random(n_cells) < 0.35, 0, 1)
    return coordinates, lineage, np.where(tumour, np.where(proliferation_score > 0.2, 2, resting), 1)


def _simulate_gaussian_field(coordinates: Array, length_scale: float, rng: np.random.Generator) -> Array:
    """Return a Gaussian random field of unit variance at `coordinates` (n_cells, 2)."""
    from scipy.ndimage import gaussian_filter

    sigma = 3  # pixels
    pixel = (coordinates * (sigma / length_scale)).astype(np.int64)
    noise = rng.standard_normal(pixel.max(axis=0) + 8 * sigma, dtype=np.float32)
    field = gaussian_filter(noise, sigma, mode="wrap")[pixel[:, 0], pixel[:, 1]]
    return (field - field.mean()) / (field.std() or 1)


def _simulate_log_levels(
    lineage: Array, state: Array, phase: Array, disordered: Array, rng: np.random.Generator
) -> dict[str, Array]:
    """Return each marker's log2 fold change over its background, shape (n_cells,)."""

    def sample_mask(probability: float) -> Array:
        return rng.random(len(state), dtype=np.float32) < probability

    def simulate_stain(positive: Array, level: float = 2.5) -> Array:
        return positive * (level + 0.4 * rng.standard_normal(len(state), dtype=np.float32))

    def simulate_oscillation(peak: float) -> Array:
        offset = phase - peak
        offset[disordered] += rng.normal(0, 0.25, disordered.sum())
        return np.nan_to_num(1.6 + 1.3 * np.cos(2 * np.pi * offset))

    epithelial, immune, stromal = (lineage == code for code in range(3))
    cycling, arrested = state == 2, state == 0
    t_cell, by_p21 = sample_mask(0.6), sample_mask(0.6)
    return {
        "DNA": 3 + np.nan_to_num((phase - 0.4) / 0.35).clip(0, 1),
        "E-cadherin": simulate_stain(epithelial & sample_mask(0.9)),
        "Keratin": simulate_stain(epithelial),
        "CD45": simulate_stain(immune),
        "CD3D": simulate_stain(immune & t_cell),
        "CD68": simulate_stain(immune & ~t_cell),
        "aSMA": simulate_stain(stromal & sample_mask(0.6)),
        "Vimentin": simulate_stain(stromal | (immune & sample_mask(0.3))),
        "Ki67": simulate_stain(cycling & (phase > 0.25)),  # low early in the cycle, where a Ki-67 index misses cells
        "PCNA": simulate_stain(cycling),
        "MCM2": simulate_stain(cycling | (arrested & sample_mask(0.2))),
        "p21": simulate_stain(arrested & by_p21, 4),
        "p27": simulate_stain(arrested & (~by_p21 | sample_mask(0.3)), 4),
    } | {name: simulate_oscillation(peak) for name, peak in _CYCLE_PEAKS.items()}
