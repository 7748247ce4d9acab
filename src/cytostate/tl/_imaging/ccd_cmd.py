"""Cell-cycle coherence and time by ccD-CMD."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Groups, Mask
from cytostate._domain.marker_matrix import get_marker_parents, read_scaled_markers
from cytostate._domain.marker_names import CELL_CYCLE, find_markers, get_canonical_name, make_marker_error
from cytostate._errors import InputError
from cytostate._messages import format_items
from cytostate._methods.cell_cycle.analysis import CycleOptions, analyze_cycle
from cytostate._numerics.blocks import Array
from cytostate._results.keys import get_weights_key
from cytostate._results.serialization import serialize_params
from cytostate._results.store import Fields, Writer, expand_to_all_obs, list_result_keys
from cytostate._validation import as_names, check_choice, check_count

from .ccd_cmd_tables import CoherenceClassifier, SpatialWindows, build_coherence_table, report_diagnostics

_PEAKS = {"CDT1": 0.2, "cyclin D1": 0.2, "cyclin E1": 0.45, "cyclin A2": 0.75, "Geminin": 0.8, "cyclin B1": 0.9}
_MIN_MARKERS, _MAX_MARKERS = 4, 50
_AUTO_EXACT_CELLS, _MAX_EXACT_CELLS = 20_000, 200_000
_MIN_CELLS = 20
_OBS_SUFFIXES = ("distance", "angle", "time")


@public_function
def ccd_cmd(
    data: Data,
    markers: Sequence[str] | None = None,
    *,
    groupby: str | Sequence[str] | None = None,
    joint: bool = False,
    proliferative_only: bool = True,
    min_cells: int = 100,
    cfd_threshold: float = 42,
    iov_threshold: float = 0.62,
    peaks: Mapping[str, float] | None = None,
    n_bootstrap: int = 0,
    window_size: float | None = None,
    sample_key: str | None = None,
    spatial_key: str = "spatial",
    form: Literal["absolute", "signed"] = "absolute",
    time_form: Literal["absolute", "signed"] = "signed",
    exact: bool | None = None,
    ellipse: bool = False,
    remove_outliers: bool = False,
    mod: str | None = None,
    layer: str | None = None,
    mask_obs: Mask = None,
    gene_symbols: str | None = None,
    key_added: str = "ccd_cmd",
    copy: bool = False,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
) -> "Data | None":
    """Compute cell-cycle pseudotime and coherence by classical multidimensional scaling of cell-cycle markers.

    The method is ccD-CMD of Gaglia, Kabraji et al. (2022, Nature Cell Biology). The circle fit distance (CFD) says
    how far cells lie from the ring, and the inter-octile variation (IOV) how unevenly they fill it.

    It reads raw intensities and scales each marker by its percentiles over all cells, so the result does not depend
    on gates. A `layer`, or a `.X` with negative values, counts as already scaled. The matrix may be dense, sparse,
    backed or a Dask array. Cells with an unusable value, or with all markers equal, are left out.

    Parameters
    ----------
    markers
        From 4 to 50 cell-cycle markers. By default, those present of cyclins A, B1, D1 and E, CDT1, Geminin,
        phospho-RB, p21 and p27.
    groupby
        Columns of `.obs`. Each group is embedded and measured by itself.
    joint
        Embed all groups in one plane with one ring, so that their positions and times can be compared.
    proliferative_only
        If :func:`~cytostate.tl.mpi` has run, take only its proliferative cells, within `mask_obs`.
    min_cells
        A group or window with fewer cells is reported as "too few cells". The paper asks for 500 to predict outcome.
    cfd_threshold
        Above this CFD, a group that is not skewed is "non-canonical"; otherwise it is "coherent".
    iov_threshold
        Above this IOV a group is "skewed". Both thresholds are the paper's, for its panel.
    peaks
        When markers peak, as a fraction of the cycle since division, which sets the origin and direction of time.
        These add to or replace the usual peaks of the cyclins, CDT1 and Geminin.
    n_bootstrap
        The number of resamples for 95% intervals of CFD and IOV; 200 will do.
    window_size
        Also measure coherence in squares of this side, in the unit of the coordinates, on each group's ring.
    sample_key
        The column of `.obs` whose samples get windows of their own. By default the conventional sample column.
    form
        The distance for the embedding, CFD and IOV: the published (1 - abs(r)) / 2, or the signed (1 - r) / 2,
        to which the thresholds do not apply.
    time_form
        The distance for time. The absolute one confuses opposite phases when markers are centred.
    exact
        Whether to embed exactly, in quadratic time, up to 200,000 cells per embedding. By default, up to 20,000.
        The signed form is always exact.
    ellipse
        Fit an ellipse along the axes, in place of a circle.
    remove_outliers
        First drop cells that are far from their ten most similar cells, for up to 200,000 cells per embedding.

    Returns
    -------
    `None`, or a changed copy. Cells that were left out get NaN, and so do groups with too few usable cells.

    `.obsm["X_<key_added>"]`
        The embedding, cells x 2.
    `.obs["<key_added>_distance"]`, `.obs["<key_added>_angle"]`
        The distance to the ring (x 1000), and the angle about its centre.
    `.obs["<key_added>_time"]`
        Time since division, in [0, 1).
    `.uns[key_added]["coherence"]`
        A row per group: `group`, the `groupby` columns, `n_cells`, `n_left_out`, `cfd`, `iov`, the class `coherence`,
        the ring (`center_x`, `center_y`, `radius`, `radius_y`), the diagnostics (`relative_cfd`, `eigenvalue_ratio`,
        `variance_explained`, `time_eigenvalue_ratio`, `time_variance_explained`, `orientation`, `oriented`, `folded`)
        and, with `n_bootstrap`, `cfd_low`, `cfd_high`, `iov_low` and `iov_high`.
    `.uns[key_added]["markers"]`, `.uns[key_added]["peaks"]`
        The markers used, and their peaks (NaN if unknown).
    `.uns[key_added]["windows"]`, `.obs["<key_added>_window_cfd"]`, `.obs["<key_added>_window_iov"]`
        With `window_size`: a row per window (`group`, `sample`, its centre `x` and `y`, `n_cells`, `cfd`, `iov`,
        `coherence`), and the measures of each cell's window.

    Examples
    --------
    >>> import cytostate as cs
    >>> adata = cs.datasets.tissue(3000)
    >>> cs.pp.normalize_markers(adata)
    >>> cs.tl.ccd_cmd(adata, groupby="sample", mask_obs=adata.obs["true_state"] == "proliferative")
    >>> adata.uns["ccd_cmd"]["coherence"]["oriented"].tolist()
    [True, True, True]
    """
    params = serialize_params(locals())
    check_choice("form", form, ("absolute", "signed"))
    check_choice("time_form", time_form, ("absolute", "signed"))
    check_choice("exact", exact, (None, True, False))
    classifier = CoherenceClassifier(
        check_count("min_cells", min_cells, minimum=_MIN_CELLS), cfd_threshold, iov_threshold, form
    )
    n_bootstrap = check_count("n_bootstrap", n_bootstrap, minimum=0, maximum=100_000)
    container = Container(data, mod)
    mpi_keys = _find_mpi_keys(container) if proliferative_only else []
    outputs = [f"obsm/{get_weights_key(key_added)}", *(f"obs/{key_added}_{name}" for name in _OBS_SUFFIXES)]
    parents = get_marker_parents(container, layer) + mpi_keys
    writer = Writer(container, key_added, "ccd_cmd", copy=copy, output_fields=outputs, parents=parents)
    available = container.get_gene_names(gene_symbols)
    indices = _find_panel(markers, available)
    selected, groups = _select_cells(container, mask_obs, mpi_keys, groupby)
    if exact or remove_outliers:
        _check_quadratic_limit(
            len(groups.codes) if joint else groups.sizes.max(), "exact" if exact else "remove_outliers"
        )
    windows = (
        None
        if window_size is None
        else SpatialWindows.from_coordinates(container, selected, window_size, sample_key, spatial_key)
    )
    options = CycleOptions(
        form=form,
        time_form=time_form,
        joint=joint,
        max_exact_cells={None: _AUTO_EXACT_CELLS, True: _MAX_EXACT_CELLS, False: 0}[exact],
        min_cells=min_cells,
        ellipse=ellipse,
        remove_outliers=remove_outliers,
        n_bootstrap=n_bootstrap,
        peaks=_resolve_peaks(available[indices], peaks or {}),
    )
    matrix = read_scaled_markers(container, indices, layer=layer, mask_obs=selected, n_jobs=n_jobs)
    cycle = analyze_cycle(matrix.rows, groups.codes, len(groups), options, np.random.default_rng(rng), matrix.threads)
    table = build_coherence_table(cycle, groups, classifier)
    report_diagnostics(cycle, table, min_cells)
    per_cell = dict(zip(_OBS_SUFFIXES, (cycle.distances, cycle.angles, cycle.time), strict=True))
    uns = {"coherence": table, "markers": available[indices], "peaks": options.peaks, "input": matrix.origin}
    if windows is not None:
        uns["windows"], per_cell["window_cfd"], per_cell["window_iov"] = windows.measure_windows(
            cycle, groups, classifier
        )
    fields = Fields(
        uns=uns,
        obs={f"{key_added}_{name}": expand_to_all_obs(values, selected) for name, values in per_cell.items()},
        obsm={get_weights_key(key_added): expand_to_all_obs(cycle.coordinates, selected)},
    )
    return writer.write(fields, params)


def _find_mpi_keys(container: Container) -> list[str]:
    """Return the key of the `mpi` result that selects the proliferative cells, as a list of length 0 or 1."""
    keys = list_result_keys(container.adata, "mpi")
    # anndata.concat keeps the labels, but drops .uns.
    if "mpi" in keys or (
        not keys and container.has_column("mpi") and container.get_column("mpi").eq("proliferative").any()
    ):
        return ["mpi"]
    if len(keys) > 1:
        raise InputError(
            f"Found several mpi results: {format_items(keys)}. "
            "Pass the proliferative cells of one as mask_obs, with proliferative_only=False."
        )
    return keys


def _select_cells(
    container: Container, mask_obs: Mask, mpi_keys: list[str], groupby: str | Sequence[str] | None
) -> tuple[Array, Groups]:
    """Return the mask of the cells to embed, and their groups, including groups without proliferative cells."""
    masked = selected = container.get_obs_mask(mask_obs)
    for key in mpi_keys:
        selected = masked & container.get_column(key).eq("proliferative").to_numpy(dtype=bool, na_value=False)
        if not selected.any():
            raise InputError(f"No cell is proliferative in .obs[{key!r}]. Pass proliferative_only=False to take all.")
    groups = container.get_groups(groupby, masked, missing=True)
    codes = groups.codes[selected[masked]]
    if (codes < 0).any():
        container.get_groups(groupby, selected)  # raises, naming the column
    return selected, Groups(codes, groups.table)


def _find_panel(markers: Sequence[str] | None, available: Array) -> list[int]:
    matches = find_markers(
        CELL_CYCLE if markers is None else as_names(markers), available, required=markers is not None
    )
    if markers is None and len(matches) < _MIN_MARKERS:
        hint = f"ccd_cmd needs {_MIN_MARKERS} cell-cycle markers, and found {len(matches)}. Name them with markers=."
        raise make_marker_error([name for name in CELL_CYCLE if name not in matches], available, hint)
    if not _MIN_MARKERS <= len(matches) <= _MAX_MARKERS:
        raise InputError(f"markers must name from {_MIN_MARKERS} to {_MAX_MARKERS} markers; got {len(matches)}.")
    return list(matches.values())


def _resolve_peaks(names: Array, user_peaks: Mapping[str, float]) -> Array:
    peaks = np.array([_PEAKS.get(get_canonical_name(name) or "", np.nan) for name in names])
    for marker, index in find_markers(user_peaks, names).items():
        if not 0 <= user_peaks[marker] <= 1:
            raise InputError(
                f"peaks must be fractions of the cycle, from 0 to 1; got {user_peaks[marker]!r} for {marker!r}."
            )
        peaks[index] = user_peaks[marker]
    return peaks


def _check_quadratic_limit(n_cells: int, argument: str) -> None:
    if n_cells > _MAX_EXACT_CELLS:
        raise InputError(
            f"{argument}=True takes quadratic time and is limited to {_MAX_EXACT_CELLS:,} cells per embedding, but one "
            f"has {n_cells:,}. Omit it, or select fewer cells with groupby or mask_obs."
        )
