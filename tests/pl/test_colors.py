import anndata as ad
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgba_array
from scipy.spatial.distance import pdist

import cytostate as cs
from cytostate.pl._core.palette import get_palette
from drawn import get_legend_colors

# Color vision deficiency matrices for linear RGB: Machado et al. (2009), at full severity.
VISIONS = {
    "normal": np.eye(3),
    "protanopia": [[0.1523, 1.0526, -0.2049], [0.1145, 0.7863, 0.0992], [-0.0039, -0.0481, 1.0520]],
    "deuteranopia": [[0.3673, 0.8606, -0.2280], [0.2801, 0.6725, 0.0474], [-0.0118, 0.0429, 0.9689]],
}
TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])


def compute_min_color_distance(colors, vision="normal"):
    """Return the minimum pairwise CIELAB distance, in which about 2 is just noticeable."""
    rgb = to_rgba_array(colors)[:, :3]
    simulated = np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92) @ np.transpose(VISIONS[vision])
    xyz = simulated.clip(0, 1) @ TO_XYZ.T / TO_XYZ.sum(axis=1)
    x, y, z = np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116).T
    return pdist(np.column_stack([116 * y, 500 * (x - y), 200 * (y - z)])).min()


def plot_values(values, **options):
    obs = pd.DataFrame({"v": values}, index=np.arange(len(values)).astype(str))
    xy = np.random.default_rng(0).random((len(obs), 2))
    return cs.pl.embedding(ad.AnnData(obs=obs, obsm={"X_umap": xy}), "v", **options)


@pytest.mark.parametrize("vision", VISIONS)
@pytest.mark.parametrize(("n", "min_distance"), [(20, 12), (50, 6)])
def test_get_palette_colors_are_distinguishable(n, min_distance, vision):
    assert compute_min_color_distance(get_palette(n), vision) > min_distance


def test_embedding_reserved_color_is_not_reused():
    assert len(set(get_legend_colors(plot_values([*"abcdefgh", "proliferative"])).values())) == 9


def test_embedding_missing_color_differs_from_zero():
    dots = plot_values([-1, 0, np.nan, 1]).collections[0]
    assert compute_min_color_distance(dots.to_rgba(np.array([0, np.nan]))) > 20


@pytest.mark.parametrize(("limits", "n_tips"), [({}, 0), ({"vmax": 2}, 1), ({"vmin": 2, "vmax": 2.5}, 2)])
def test_colorbar_is_extended_where_values_exceed_limits(limits, n_tips):
    assert len(plot_values([1.0, 2.0, np.nan, 3.0], **limits).child_axes[0].patches) == n_tips


def test_embedding_uses_square_root_scale_for_skewed_intensities():
    rng = np.random.default_rng(0)
    adata = ad.AnnData(np.column_stack([rng.lognormal(5, 1.5, 500), rng.random(500)]), obsm={"X_umap": np.eye(500, 2)})
    for gene, limits, expected in [("0", {}, 0.5), ("0", {"vmin": 0}, 0.25), ("1", {}, 0.25)]:
        norm = cs.pl.embedding(adata, gene, **limits).collections[0].norm
        assert norm(norm.vmin + 0.25 * (norm.vmax - norm.vmin)) == pytest.approx(expected)
