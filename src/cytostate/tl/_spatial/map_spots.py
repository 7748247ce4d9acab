"""Component weights or cell-type fractions for spatial spots, from single cells."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._data.matrix import InputScale, read_matrix
from cytostate._errors import InputError
from cytostate._messages import warn_user
from cytostate._methods.mapping.alignment import embed_standardized, unmix_spots
from cytostate._methods.mapping.poisson import fit_poisson
from cytostate._methods.mapping.states import (
    SpotMixtures,
    compute_marker_scores,
    compute_spot_weights,
    compute_state_profiles,
    select_informative_genes,
)
from cytostate._numerics.blocks import Array
from cytostate._numerics.moments import compute_column_moments, compute_row_sums
from cytostate._numerics.row_blocks import RowBlocks, take_columns
from cytostate._results.components import Components
from cytostate._results.projection import Projection, Query, build_projection_fields, make_projection_writer
from cytostate._results.serialization import serialize_params
from cytostate._validation import check_choice, check_count
from cytostate.tl._components.registry import get_component_method

from .map_spots_input import (
    SpotReference,
    build_spot_graph,
    match_detected_genes,
    read_fit,
    read_fitted_reference,
    read_labelled_reference,
    restrict_mask,
)

_MIN_SPOTS_TO_ALIGN = 10


@public_function
def map_spots(
    data: Data,
    reference: Data,
    key: str,
    *,
    method: Literal["poisson", "standardize", "adversarial"] = "poisson",
    n_top_genes: int = 2000,
    n_steps: int = 500,
    sample_key: str | None = None,
    spatial_key: str | None = "spatial",
    mod: str | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    input_scale: InputScale = "auto",
    mask_obs: Mask = None,
    mask_var: Mask = None,
    gene_symbols: str | None = None,
    reference_mod: str | None = None,
    reference_layer: str | None = None,
    reference_scale: InputScale = "auto",
    reference_gene_symbols: str | None = None,
    key_added: str | None = None,
    copy: bool = False,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
) -> "Data | None":
    """Deconvolve spatial spots with a single-cell reference, into cell-type fractions or component weights.

    A spot is modelled as a mixture of states: the labels, or clusters of cells by expression and weights.
    The platform effect is estimated from all spots together, so map a whole section in one call. Both
    objects need raw counts, in `.X` or `.layers["counts"]`.

    Parameters
    ----------
    reference
        The single cells.
    key
        A component result in `reference`, or a column of its `.obs` with labels. Unlabelled cells are left out.
    method
        `"poisson"` fits a Poisson mixture with a platform factor and a background for each gene.
        `"standardize"` gives each gene of
        the spots its mean and variance in the cells. `"adversarial"` then aligns the two further, after scMMGAN
        (Amodio et al. 2022). The last two assume similar state proportions in spots and cells.
    n_top_genes
        How many of the shared genes to use: those that differ most between the states.
    n_steps
        Training steps of the adversarial alignment.
    sample_key
        The column of `.obs` that names each spot's section. Neighbours are searched within sections.
    spatial_key
        The coordinates in `.obsm`. If they exist, `"poisson"` lets shallow bins, as of Visium HD, borrow strength from
        their neighbours, as far as that improves the prediction of held-out counts. `None` solves each spot alone.
    mask_var
        The genes of `data` to choose from: a boolean array, or the name of a boolean column of `.var`.
    reference_mod
        The modality of `reference`, if that is a MuData.
    reference_layer
        The layer of `reference` that holds its counts.
    reference_gene_symbols
        The column of the reference's `.var` whose names are matched.
    key_added
        The name under which to store the result. By default, `key`.

    Returns
    -------
    `None`, or the copy. It sets the fields of a component result:

    `.obsm["X_<key>"]`
        Each state's fraction of a spot's counts or, for a component result, the mean weights of its cells. Spots
        outside `mask_obs`, and those without a count in the genes used, get NaN.
    `.varm["<key>"]`, `.varm["<key>_score"]`, `.obs["<key>_fit_id"]`
        Those of the fit; for labels, each gene's fraction of a state's counts, and its marker score.
    `.obs["<key>_error"]`
        The reconstruction error of each spot. `.uns[key]["error_kind"]` says what it measures.
    `.obs["<key>"]`
        From an `aanet` fit, the archetype to which a spot is committed.
    `.uns[key]`
        `projected` is true; `n_genes_matched` of the reference's `n_genes` were found, and `genes_used` were used.
        With `"poisson"`: the `background_fraction` of the counts, and the neighbours' `prior_strength` in counts.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> spots = cs.datasets.pseudospots(cells[350:], "cell_type", n_spots=50)
    >>> cs.tl.map_spots(spots, cells[:350], "cell_type")
    >>> cs.get.weights(spots, "cell_type").shape
    (50, 10)
    """
    params = serialize_params(locals())
    check_choice("method", method, ("poisson", "standardize", "adversarial"))
    check_count("n_steps", n_steps)
    container, source = Container(data, mod), Container(reference, reference_mod)
    fit, entry = read_fit(source, key)
    key_added = key if key_added is None else key_added
    writer = make_projection_writer(container, key_added, entry["method"], "map_spots", copy)
    options: dict[str, Any] = {
        "layer": layer,
        "use_raw": use_raw,
        "input_scale": input_scale,
        "mask_var": mask_var,
        "gene_symbols": gene_symbols,
    }
    read_spots = partial(read_matrix, container, "counts", layout="csr", n_jobs=n_jobs, **options)
    spots, generator = read_spots(mask_obs=mask_obs), np.random.default_rng(rng)
    options = {
        "layer": reference_layer,
        "input_scale": reference_scale,
        "gene_symbols": reference_gene_symbols,
        "n_jobs": n_jobs,
    }
    spot_reference = (
        read_fitted_reference(source, fit, generator, **options)
        if fit
        else read_labelled_reference(source, key, **options)
    )
    check_count("n_top_genes", n_top_genes, minimum=len(spot_reference.names))

    counts = compute_column_moments(spot_reference.cells.rows, spot_reference.states, len(spot_reference.names)).total
    columns = match_detected_genes(spot_reference, counts, spots, container.adata.obs_names)
    shared = np.flatnonzero(columns >= 0)
    top, totals = select_informative_genes(counts[:, shared], n_top_genes), counts[:, shared].sum(axis=1)
    selected_genes = shared[top]
    spot_rows = take_columns(spots.rows, columns[selected_genes]).persist()
    if not (has_counts := spot_rows.map_concat(compute_row_sums) > 0).all():
        warn_user(
            f"{(~has_counts).sum():,} spots have no count in the genes used, and get NaN. Drop them with mask_obs."
        )
        spots = read_spots(mask_obs=restrict_mask(spots.obs_mask, has_counts))
        spot_rows = take_columns(spots.rows, columns[selected_genes]).persist()
    if method == "poisson":
        profiles = compute_state_profiles(counts[:, shared])[:, top]
        graph = build_spot_graph(container, spots, sample_key, spatial_key)
        mixtures = fit_poisson(spot_rows, profiles, totals / totals.sum(), graph, generator, spots.threads)
    else:
        mixtures = _fit_by_alignment(
            spot_rows,
            take_columns(spot_reference.cells.rows, selected_genes),
            spot_reference.states,
            method,
            n_steps,
            generator,
        )

    result = _build_components(mixtures.fractions, spots.obs_mask, spot_reference, counts, totals)
    report = {"input": spots.origin, "n_genes_matched": len(shared), "n_genes": len(columns)}
    query = Query(container, key_added, spots.obs_mask, gene_symbols=gene_symbols, report=report)
    fields = build_projection_fields(
        query,
        result,
        entry,
        Projection(result.weights, mixtures.error, mixtures.error_kind),
        get_component_method(entry["method"]).inherited_fields,
    )
    fields.uns |= mixtures.diagnostics | {
        "reference_input": spot_reference.cells.origin,
        "genes_used": spot_reference.cells.genes[selected_genes],
    }
    if entry["method"] == "aanet":
        fields.obs[key_added] = result.assign_labels()
    return writer.write(fields, params)


def _fit_by_alignment(
    spots: RowBlocks, cells: RowBlocks, codes: Array, method: str, n_steps: int, rng: np.random.Generator
) -> SpotMixtures:
    if spots.shape[0] < _MIN_SPOTS_TO_ALIGN:
        raise InputError(f"method={method!r} needs at least {_MIN_SPOTS_TO_ALIGN} spots. Use method='poisson'.")
    spot_points, cell_points = embed_standardized(spots, cells, rng)
    if method == "adversarial":
        from cytostate._methods.mapping.adversarial import align_adversarially

        spot_points = align_adversarially(spot_points, cell_points, n_steps, rng)
    return unmix_spots(spot_points, cell_points, codes)


def _build_components(
    fractions: Array, mask: Array, spot_reference: SpotReference, counts: Array, totals: Array
) -> Components:
    if spot_reference.fit is not None:
        return replace(
            spot_reference.fit,
            weights=compute_spot_weights(fractions, spot_reference.fit.weights, spot_reference.states, totals),
            mask=mask,
        )
    profiles, genes = compute_state_profiles(counts), spot_reference.cells.genes
    return Components(
        spot_reference.names, "simplex", fractions, mask, genes, profiles.T, compute_marker_scores(profiles).T, {}
    )
