import numpy as np
from scipy.spatial import KDTree

import cytostate as cs


def test_pseudospots_spatial_layout_is_autocorrelated():
    cells = cs.datasets.bulk_mixtures(n_samples=1, n_genes=100)[1]
    spots = cs.datasets.pseudospots(cells, "cell_type", 150, spatial=True)
    distances, nearest = KDTree(spots.obsm["spatial"]).query(spots.obsm["spatial"], k=2)
    assert (distances[:, 1] == 100).all()
    for fractions in spots.obsm["truth"].T:
        assert np.corrcoef(fractions, fractions[nearest[:, 1]])[0, 1] > 0.5
    assert "spatial" not in cs.datasets.pseudospots(cells, "cell_type", 5).obsm
