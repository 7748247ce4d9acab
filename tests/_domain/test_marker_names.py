import numpy as np
import pytest
from anndata import AnnData

from cytostate._data.container import Container
from cytostate._domain.marker_matrix import read_markers
from cytostate._domain.marker_names import find_marker, find_markers, get_canonical_name


@pytest.mark.parametrize(
    ("query", "name"),
    [
        *[("Ki-67", n) for n in ("KI67", "C_ki67", "Ki67: Nucleus: Mean", "Nucleus: Ki 67 mean", "MKI67_cellMask")],
        ("KI67", "Er(168)_168Er-Ki67: Nucleus: Mean"),
        ("p21", "p21 (Waf1/Cip1)"),
        ("cyclin A2", "cycA"),
        ("cyclin D1", "Cyclin D1"),
        ("phospho-RB", "p-Rb"),
        ("aSMA", "\N{GREEK SMALL LETTER ALPHA}-SMA"),
        ("pan-cytokeratin", "Keratin_570"),
        ("CD3D", "CD3_1"),
        ("FOXP3", "Foxp3_nucleiMask"),
    ],
)
def test_find_marker_matches_aliases(query, name):
    assert find_marker(query, ["DNA1", "RB", "pRB_over_RB", name]) == 3


@pytest.mark.parametrize(
    ("query", "name"),
    [
        ("CD4", "CD45"),
        ("CD45", "CD45-RO"),
        ("CD31", "CD3_1"),
        ("panCK", "Keratin 14"),
        ("p27", "phospho-p27"),
        ("cyclin D1", "Cyclin D 3"),
    ],
)
def test_find_marker_rejects_different_markers(query, name):
    assert find_marker(query, [name]) == -1


def test_find_markers_errors_list_candidates():
    names = ["Ki67_1", "Ki67_2", "PCNA"]
    with pytest.raises(ValueError, match="'Ki67_1', 'Ki67_2'"):
        find_marker("Ki-67", names)
    with pytest.raises(KeyError, match=r"MCM2.*Candidates: 'Ki67_1'"):
        find_markers(["MCM2"], names)
    assert find_markers(["pcna", "MCM2", "Ki67_2"], names, required=False) == {"pcna": 2, "Ki67_2": 1}


def test_get_canonical_name_resolves_aliases():
    assert [get_canonical_name(n) for n in ("cycB1", "Cdt1", "pRB_over_RB")] == ["cyclin B1", "CDT1", None]


def test_read_markers_preserves_order_and_rejects_raw_input():
    adata = AnnData(np.arange(12, dtype=np.float32).reshape(3, 4))
    with pytest.raises(ValueError, match="normalize_markers"):
        read_markers(Container(adata), [3, 0])
    adata.layers["markers_normalized"] = adata.X - 5
    np.testing.assert_array_equal(read_markers(Container(adata), [3, 0, 2]).rows.collect(), adata.X[:, [3, 0, 2]] - 5)
