"""Per-cell neighbourhood statistics: label smoothing and the distance to a class."""

from collections.abc import Sequence

import numpy as np

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._domain.coordinates import read_coordinates
from cytostate._messages import format_items, warn_user
from cytostate._methods.spatial.neighborhood import compute_nearest_distances, compute_neighborhood_fractions
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._results.keys import get_weights_key
from cytostate._results.serialization import serialize_params
from cytostate._results.store import Fields, Writer, expand_labels, expand_to_all_obs
from cytostate._validation import check_count, check_memory, make_key_error

from .spatial_input import MAX_NEIGHBORS, SampleMarks, SpatialInput, get_default_key, read_mark_variable


@public_function
def smooth_labels(
    data: Data,
    key: str,
    *,
    n_neighbors: int = 40,
    sample_key: str | None = None,
    spatial_key: str = "spatial",
    mod: str | None = None,
    mask_obs: Mask = None,
    key_added: str | None = None,
    copy: bool = False,
    n_jobs: int | None = None,
) -> "Data | None":
    """Smooth labels by a k-nearest-neighbour majority vote within each sample, for maps of whole slides.

    Gaglia, Kabraji et al. (2022, Nature Cell Biology) use this for maps of MPI. Smoothing autocorrelates any
    labels, so run spatial statistics on the original ones. The expression matrix is not read.

    Parameters
    ----------
    key
        The column of `.obs` with the labels. Cells whose label is missing or "excluded" are left out.
    n_neighbors
        The number of neighbours that vote, beside the cell itself.
    sample_key
        The column of `.obs` that names each cell's sample. By default the conventional one, if there is any.
    key_added
        The name under which to store the result. By default ``"<key>_smooth_labels"``.

    Returns
    -------
    `None`, or a changed copy.

    `.obs[key_added]`
        The most frequent label, or "excluded". In a tie a cell keeps its own label, if that is among the most frequent.
    `.obsm["X_<key_added>"]`
        The fraction of each label, in the order of `.uns[key_added]["classes"]`.

    Examples
    --------
    >>> import cytostate as cs
    >>> adata = cs.datasets.tissue(1000)
    >>> cs.tl.smooth_labels(adata, "true_lineage")
    >>> adata.obsm["X_true_lineage_smooth_labels"].shape
    (1000, 3)
    """
    params = serialize_params(locals())
    k = check_count("n_neighbors", n_neighbors, maximum=MAX_NEIGHBORS)
    container, executor = Container(data, mod), ThreadExecutor(n_jobs)
    inputs = SpatialInput.from_container(container, (key, None), (mask_obs, None), sample_key, spatial_key)
    key_added = get_default_key(key, "smooth_labels") if key_added is None else key_added
    output_fields = [f"obs/{key_added}", f"obsm/{get_weights_key(key_added)}"]
    writer = Writer(
        container, key_added, "smooth_labels", copy=copy, output_fields=output_fields, parents=inputs.parents
    )
    names, mask = inputs.source.names, inputs.source.mask
    check_memory(8 * len(mask) * len(names), "The matrix of label fractions", "Merge classes, or pass fewer cells.")
    fractions, majority_codes = (
        np.empty((len(inputs.cells), len(names)), np.float32),
        np.empty(len(inputs.cells), np.int32),
    )

    def smooth_sample(sample: SampleMarks, _: int, sample_executor: ThreadExecutor) -> None:
        for cells, chunk_fractions, chunk_codes in compute_neighborhood_fractions(
            inputs.coordinates.points, sample.sources, sample.source, k, sample_executor
        ):
            fractions[cells], majority_codes[cells] = chunk_fractions, chunk_codes

    inputs.map_samples(smooth_sample, executor)
    named_by = {"classes": inputs.parents[0]} if inputs.parents else {}
    fields = Fields(
        uns={"classes": names, "input": inputs.coordinates.origin, "named_by": named_by},
        obs={key_added: expand_labels(majority_codes, names, mask)},
        obsm={get_weights_key(key_added): expand_to_all_obs(fractions, mask)},
    )
    return writer.write(fields, params)


@public_function
def distance_to(
    data: Data,
    key: str,
    label: str | int | Sequence[str | int],
    *,
    sample_key: str | None = None,
    spatial_key: str = "spatial",
    mod: str | None = None,
    mask_obs: Mask = None,
    key_added: str | None = None,
    copy: bool = False,
    n_jobs: int | None = None,
) -> "Data | None":
    """Compute each cell's distance to the nearest other cell of a class in its sample.

    The expression matrix is not read.

    Parameters
    ----------
    key
        The column of `.obs` with the labels.
    label
        The class, or several that count as one.
    sample_key
        The column of `.obs` that names each cell's sample. By default the conventional one, if there is any.
    mask_obs
        The cells to use, both to measure from and to measure to: a boolean array, or the name of a boolean column.
    key_added
        The name under which to store the result. By default ``"distance_to_<label>"``.

    Returns
    -------
    `None`, or a changed copy.

    `.obs[key_added]`
        The distance, in the unit of the coordinates; NaN if the sample has no other cell of the class.

    Examples
    --------
    >>> import cytostate as cs
    >>> adata = cs.datasets.tissue(1000, n_samples=1)
    >>> cs.tl.distance_to(adata, "true_lineage", "immune")
    >>> bool(adata.obs["distance_to_immune"].gt(0).all())
    True
    """
    params = serialize_params(locals())
    container, executor = Container(data, mod), ThreadExecutor(n_jobs)
    mask = container.get_obs_mask(mask_obs)
    variable = read_mark_variable(container, key, mask)
    requested = [str(name) for name in np.atleast_1d(np.asarray(label, dtype=object))]
    for name in requested or [""]:
        if name not in variable.names:
            raise make_key_error(name, f"the labels of the selected cells in .obs[{key!r}]", variable.names)
    key_added = get_default_key("distance_to", "_".join(requested)) if key_added is None else key_added
    output_fields = [f"obs/{key_added}"]
    writer = Writer(
        container, key_added, "distance_to", copy=copy, output_fields=output_fields, parents=variable.parents
    )
    coordinates = read_coordinates(container, mask, sample_key, spatial_key)
    is_target = (np.isin(variable.names, requested).take(variable.marks.values, mode="clip") & variable.mask)[mask]
    distances = compute_nearest_distances(
        coordinates.points, coordinates.samples.get_member_indices(), is_target, executor
    )
    n_targets = np.bincount(coordinates.samples.codes[is_target], minlength=len(coordinates.samples))
    if not n_targets.all():
        empty_samples = np.array(coordinates.samples.labels)[n_targets == 0]
        warn_user(
            f"No cell is {format_items(requested)} in the samples {format_items(empty_samples)}, "
            "so their distances are NaN."
        )
    if (n_targets == 1).any():
        singleton_samples = np.array(coordinates.samples.labels)[n_targets == 1]
        warn_user(
            f"Only one cell is {format_items(requested)} in the samples {format_items(singleton_samples)}, "
            "so its distance is NaN."
        )
    return writer.write(
        Fields(uns={"input": coordinates.origin}, obs={key_added: expand_to_all_obs(distances, mask)}), params
    )
