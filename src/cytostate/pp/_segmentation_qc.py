"""Quality control of cell segmentation and of cell loss between staining rounds."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, Data
from cytostate._data.matrix import read_matrix
from cytostate._domain.marker_matrix import INTENSITY_OPTIONS, QC
from cytostate._domain.marker_names import find_markers, is_dna, make_marker_error
from cytostate._errors import InputError
from cytostate._messages import format_items, logger
from cytostate._numerics.blocks import Array
from cytostate._results.keys import make_column_keys
from cytostate._results.serialization import deserialize_param, serialize_params
from cytostate._results.store import Fields, Writer
from cytostate._validation import as_names, make_key_error

Bounds = Sequence[float]


@public_function
def segmentation_qc(
    data: Data,
    *,
    min_solidity: float | None = None,
    area: Bounds | None = None,
    ranges: Mapping[str, Bounds] | None = None,
    min_dna: float | None = None,
    min_dna_ratio: float | None = None,
    dna: str | Sequence[str] | None = None,
    cytoplasm_layer: str | None = None,
    rounds: Mapping[str, int] | None = None,
    mod: str | None = None,
    layer: str | None = None,
    key_added: str = QC,
    copy: bool = False,
    n_jobs: int | None = None,
) -> "Data | None":
    """Run segmentation quality control, and find the staining round in which each cell was lost (Gaglia et al. 2022).

    No cell is removed. `normalize_markers` fits each marker on the cells that were still there in its round, and later
    tools exclude failed values, even if the markers were normalized first. A lost cell stays lost. Bounds depend on the
    microscope, so only those that you pass apply; without any, a cell is lost once its DNA is zero or missing.
    Expects raw intensities.

    Parameters
    ----------
    min_solidity
        The minimum solidity, such as 0.7.
    area
        The minimum and maximum area, such as ``(20, 500)`` pixels at 20x: of the nucleus, if `.obs` has several areas.
    ranges
        The minimum and maximum value for other columns of `.obs`, such as ``{"Cytoplasm: Area": (5, 800)}``.
    min_dna
        The minimum raw DNA intensity in each round, such as 512.
    min_dna_ratio
        The minimum ratio of nuclear to cytoplasmic DNA in each round, such as 0.5. It needs `cytoplasm_layer`.
    dna
        The DNA channel of each round, in order. By default all that are named like DNA, DAPI or Hoechst.
    cytoplasm_layer
        The layer that holds the intensities in the cytoplasm.
    rounds
        The round of a marker, counted from 1. By default that of the last DNA channel before it in `.var_names`.

    Returns
    -------
    `.obs[key_added]`
        Whether the cell passes in every round.
    `.obs[key_added + "_rounds"]`
        The number of rounds that it passes: 0 if its shape fails.
    `.var[key_added + "_round"]`
        Each marker's round.
    `.uns[key_added]["table"]`
        For each check, the cells that fail it (`n_failed`) and those left after it (`n_left`).

    Examples
    --------
    >>> import cytostate as cs
    >>> adata = cs.datasets.tissue(1000)
    >>> cs.pp.segmentation_qc(adata, min_solidity=0.85, area=(20, 500))
    >>> adata.uns["segmentation_qc"]["table"]["check"].tolist()
    ['Solidity', 'Area', 'DNA']
    """
    params = serialize_params(locals())
    container = Container(data, mod)
    writer = Writer(container, key_added, "segmentation_qc", copy=copy)
    names = container.get_gene_names()
    channels = list(find_markers(as_names(dna), names).values()) or [j for j, name in enumerate(names) if is_dna(name)]
    shape = _evaluate_shape_checks(container, min_solidity, area, deserialize_param(ranges) or {})
    if not channels and (min_dna is not None or min_dna_ratio is not None or not shape):
        raise make_marker_error(["DNA"], names, "Name the DNA channels with dna=, or pass only bounds on the shape.")
    if min_dna_ratio is not None and cytoplasm_layer is None:
        raise InputError("min_dna_ratio needs cytoplasm_layer: the layer that holds the intensities in the cytoplasm.")
    dna_checks = []
    if channels:
        nucleus = _read_intensities(container, channels, layer, n_jobs)
        has_dna = (nucleus > 0) & (nucleus >= (min_dna or 0))
        if min_dna_ratio is not None:
            has_dna &= nucleus >= min_dna_ratio * _read_intensities(container, channels, cytoplasm_layer, n_jobs)
        dna_checks = list(zip(names[channels], has_dna, strict=True))
    is_remaining = np.ones(container.adata.n_obs, dtype=bool)
    n_rounds_passed, table = np.zeros(len(is_remaining), dtype=np.int16), []
    for index, (check, is_passing) in enumerate([*shape, *dna_checks]):
        is_remaining &= is_passing
        n_rounds_passed += is_remaining & (index >= len(shape))
        table.append((check, np.count_nonzero(~is_passing), np.count_nonzero(is_remaining)))
    n_rounds_passed = n_rounds_passed if dna_checks else is_remaining.astype(np.int16)
    if not n_rounds_passed.any():
        failed = ", ".join(f"{n_failed:,} fail {check}" for check, n_failed, _ in table)
        raise InputError(f"No cell passes: {failed}. Check the bounds and their units; intensities must be raw.")
    logger.info("%d of %d cells pass in every round.", is_remaining.sum(), len(is_remaining))
    fields = Fields(
        uns={"table": pd.DataFrame(table, columns=["check", "n_failed", "n_left"])},
        obs={key_added: is_remaining, f"{key_added}_rounds": n_rounds_passed},
        var={f"{key_added}_round": _assign_marker_rounds(names, channels, deserialize_param(rounds) or {})},
    )
    return writer.write(fields, params)


def _evaluate_shape_checks(
    container: Container, min_solidity: float | None, area: Bounds | None, ranges: Mapping[str, Bounds]
) -> list[tuple[str, Array]]:
    bounds: dict[str, Bounds] = {}
    if min_solidity is not None:
        bounds[_find_shape_column(container, "solidity")] = (min_solidity, np.inf)
    if area is not None:
        bounds[_find_shape_column(container, "area")] = area
    checks = []
    for name, limits in {**bounds, **ranges}.items():
        if np.shape(limits) != (2,) or None in limits or not limits[0] <= limits[1]:
            raise InputError(f"The bounds of {name!r} must be two numbers (minimum, maximum); got {limits!r}.")
        # A column can be named as in the export, which io.read_cells converts to a valid key.
        key = next(filter(container.has_column, [name, *make_column_keys([name])]), name)
        values = container.get_numeric_column(key)
        checks.append((name, (values >= limits[0]) & (values <= limits[1])))
    return checks


def _find_shape_column(container: Container, measure: str) -> str:
    columns = container.adata.obs.columns
    with_unit = rf"{measure}([\W_]+(.m|px|pixels|square)([\W_²].*)?)?"
    for pattern in (measure, rf"nucle[a-z]*[\W_]+{with_unit}", rf"([a-z]+[\W_]+)?{with_unit}"):
        matches = [name for name in columns if re.fullmatch(pattern, name, re.IGNORECASE)]
        if len(matches) > 1:
            raise InputError(
                f"Several .obs columns match {measure!r}: {format_items(matches)}. Select one with ranges=."
            )
        if matches:
            return matches[0]
    raise make_key_error(measure, ".obs", columns, "Name the column with ranges={column: (minimum, maximum)}.")


def _read_intensities(container: Container, channels: list[int], layer: str | None, n_jobs: int | None) -> Array:
    """Return the intensities of `channels`, shape (n_channels, n_cells)."""
    channel_mask = np.isin(np.arange(container.adata.n_vars), channels)
    matrix = read_matrix(container, "anything", layer=layer, mask_var=channel_mask, n_jobs=n_jobs, **INTENSITY_OPTIONS)
    return np.asarray(matrix.rows.collect()).T[np.searchsorted(sorted(channels), channels)]


def _assign_marker_rounds(names: Array, channels: list[int], user_rounds: Mapping[str, int]) -> Array:
    rounds = np.ones(len(names), dtype=np.int16)
    for round_number, channel in sorted(enumerate(channels, start=1), key=lambda pair: pair[1]):
        rounds[channel:] = round_number
    n_rounds = max(len(channels), 1)
    for marker, index in find_markers(user_rounds, names).items():
        if user_rounds[marker] not in range(1, n_rounds + 1):
            raise InputError(f"The round of {marker!r} must be from 1 to {n_rounds}, one for each DNA channel.")
        rounds[index] = user_rounds[marker]
    return rounds
