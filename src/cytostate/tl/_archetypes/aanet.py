"""`tl.aanet`: archetypal analysis of a continuum of cell states."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, get_args

import numpy as np
import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._data.matrix import InputScale
from cytostate._errors import InputError
from cytostate._messages import logger, warn_user
from cytostate._methods.archetypes.covariates import (
    CovariateProjection,
    count_varying_dimensions,
    fit_covariate_projection,
)
from cytostate._methods.archetypes.fit import ArchetypeModel, ModelKind
from cytostate._methods.archetypes.library_size import estimate_library_size_effects
from cytostate._methods.archetypes.pipeline import ArchetypeAnalysis, run_archetype_analysis
from cytostate._methods.archetypes.selection import MAX_VARIANCE_RATIO, ArchetypeCountSelection
from cytostate._numerics.blocks import Array
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._results.components import Components, build_component_fields, list_component_fields
from cytostate._results.serialization import serialize_params
from cytostate._results.store import Writer, expand_to_all_obs
from cytostate._validation import as_names, check_choice, check_count, resolve_component_counts

from .cell_mask import exclude_empty_cells
from .covariates import (
    LIBRARY_SIZE_COVARIATE,
    LibrarySizes,
    build_design,
    compute_library_size_terms,
    describe_covariates,
    find_library_sizes,
)
from .embedding import InputEmbedding, read_input_embedding
from .preprocessing import LogCountPreprocessing, MatrixPreprocessing

_CANDIDATES = range(2, 13)
_MAX_ARCHETYPES = 50
_MAX_PCS = 500
_CELLS_PER_ARCHETYPE = 3
_MAX_EXTRA_PCS = 30  # computed beyond n_pcs, since each covariate can remove one dimension


@public_function
def aanet(
    data: Data,
    n_archetypes: int | Iterable[int] | None = None,
    *,
    use_rep: str | None = None,
    covariates: str | Sequence[str] | None = LIBRARY_SIZE_COVARIATE,
    batch_key: str | None = None,
    model: ModelKind = "auto",
    n_pcs: int = 20,
    drop_outliers: bool = True,
    device: str | None = None,
    mod: str | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    input_scale: InputScale = "auto",
    mask_obs: Mask = None,
    mask_var: Mask = None,
    key_added: str = "aanet",
    copy: bool = False,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
) -> "Data | None":
    """Run archetypal analysis (AAnet): find the extreme cell states, and each cell's affinity to them.

    It fits a linear simplex, and blends it with an autoencoder to the extent that held-out cells show curvature. Any
    data get archetypes; `tl.simplex_test` tests whether they fill a simplex. The method is that of Venkat, Youlten,
    San Juan et al. (2025, Cancer Discovery).

    It reads `.obsm["X_magic"]`, else an `.obsm["X_pca"]` or `.obsm["pca"]` that the matrix reproduces. Otherwise, and
    always with a mask, `layer` or `use_raw`, it computes a PCA: of 2,000 log-normalised highly variable genes if there
    are counts, linear or invertible log values (see `input_scale`), else of `.X` unchanged. The matrix may be backed or
    a Dask array.

    Parameters
    ----------
    n_archetypes
        The number of archetypes, at most 50, or several candidates. `None` selects the smallest of 2 to
        12 whose residuals are noise.
    use_rep
        The embedding in `.obsm` to read, or `"X"` for the matrix as it is, without normalising.
    covariates
        What to remove: `"depth"` (the library size), columns of `.obs`, or `None`. Only the technical effect of the
        library size is removed, so states may differ in RNA content. A column is regressed out, along with any
        correlated biology.
    batch_key
        The column of `.obs` whose groups are each moved to the common mean.
    model
        `"auto"` blends the two fits; `"linear"` and `"network"` give each alone.
    n_pcs
        The number of leading principal components of the embedding that the fit uses.
    drop_outliers
        Omit distant cells and isolated clusters of under 2% from the fit. They still get affinities.
    device
        The torch device on which the network is trained, such as `"cuda"`. By default, the CPU.

    Returns
    -------
    `None`, or the copy. It sets:

    `.obsm["X_aanet"]`
        Affinities, cells x archetypes, in rows that sum to 1. The archetype of highest mean affinity is first.
    `.obs["aanet"]`
        The archetype to which a cell is committed (affinity above 0.5), `"uncommitted"`, or `"excluded"` if it
        is masked or has no counts.
    `.obs["aanet_outlier"]`
        Whether the cell was omitted from the fit as an outlier or for lack of counts.
    `.obs["aanet_fit_id"]`
        The identifier of this fit.
    `.obsm["aanet_pca"]`
        The cells in the space of the fit, without the covariates.
    `.varm["aanet"]`, `.varm["aanet_score"]`
        Each archetype's expression, log-normalised for counts and else on the scale of the input, and
        its difference from the mean cell.
    `.uns["aanet"]`
        `input`; the `covariates` that were removed; `archetypes`, in the input embedding (`aanet_pca`, for a PCA
        of counts); `network_weight`, and the `continuity` and `curvature` that set it (NaN where not measured);
        `variance_explained`; `extrema`, the cells that are diffusion extrema, if a network was trained; `selection`,
        if the number was chosen; and the `model` for `tl.project`.

    Examples
    --------
    >>> import cytostate as cs
    >>> adata = cs.datasets.curved_simplex(1000, 3)
    >>> cs.tl.aanet(adata, 3)
    >>> adata.obsm["X_aanet"].shape, adata.uns["aanet"]["network_weight"]
    ((1000, 3), 1.0)
    """
    params = serialize_params(locals())
    check_choice("model", model, get_args(ModelKind))
    n_pcs = check_count("n_pcs", n_pcs, maximum=_MAX_PCS)
    container, threads, generator = Container(data, mod), ThreadExecutor(n_jobs), np.random.default_rng(rng)
    outlier_key, space_key = f"{key_added}_outlier", f"{key_added}_pca"
    output_fields = [*list_component_fields(key_added), f"obs/{key_added}", f"obs/{outlier_key}", f"obsm/{space_key}"]
    writer = Writer(container, key_added, "aanet", copy=copy, output_fields=output_fields)
    mask = container.get_obs_mask(mask_obs)
    _resolve_candidates(n_archetypes, int(mask.sum()), n_pcs)
    _check_device(device)
    names, columns = as_names(covariates), [name for name in as_names(covariates) if name != LIBRARY_SIZE_COVARIATE]
    # This also checks the columns before the work starts.
    n_effects = sum(
        len(term.get("levels", [0])) for term in describe_covariates(container, mask, columns, batch_key).values()
    )

    rank = n_pcs + min(2 + n_effects, _MAX_EXTRA_PCS)
    source = read_input_embedding(
        container,
        use_rep,
        mask,
        mask_var,
        rank,
        generator,
        prefer_stored=mask_obs is None and mask_var is None and layer is None and not use_raw,
        layer=layer,
        use_raw=use_raw,
        input_scale=input_scale,
        n_jobs=n_jobs,
    )
    library_sizes = source.library_sizes
    # With use_rep="X", the totals of unnormalised counts are part of the signal.
    is_unnormalized = (
        use_rep == "X"
        and isinstance(source.preprocessing, MatrixPreprocessing)
        and source.preprocessing.normalization.scale == "counts"
    )
    if library_sizes is None and LIBRARY_SIZE_COVARIATE in names and not is_unnormalized:
        default_scale = input_scale if layer is None and not use_raw else "auto"
        library_sizes = find_library_sizes(container, source.mask, input_scale=default_scale, n_jobs=n_jobs)
    terms = describe_covariates(
        container, source.mask, columns, batch_key, library_sizes if LIBRARY_SIZE_COVARIATE in names else None
    )
    removed = [term["name"] for term in terms.values()]
    logger.info("Fitting archetypes to %s, with these covariates removed: %s.", source.origin, removed or "none")
    space, points, is_usable = _remove_covariates(container, source, terms, library_sizes, n_pcs, generator, threads)

    candidates = _resolve_candidates(n_archetypes, int(is_usable.sum()), _count_dimensions(points[is_usable], source))
    analysis = run_archetype_analysis(
        points,
        is_usable,
        candidates,
        model=model,
        drop_outliers=drop_outliers,
        device=device,
        rng=generator,
        threads=threads,
    )
    simplex = analysis.fit.simplex

    fitted_mask = exclude_empty_cells(container, source.mask, is_usable)
    result = _build_components(source, space, terms, simplex, analysis.affinities[is_usable], fitted_mask)
    fields = build_component_fields(container, key_added, result)
    fields.obs[key_added] = result.assign_labels()
    fields.obs[outlier_key] = expand_to_all_obs(analysis.is_outlier, source.mask, 0).astype(bool)
    fields.obsm[space_key] = expand_to_all_obs(points[is_usable], fitted_mask)
    fields.uns |= _build_diagnostics(analysis, container.adata.obs_names[source.mask])
    if analysis.selection is not None:
        fields.uns["selection"] = _report_selection(analysis.selection)
    fields.uns |= {"input": source.origin, "covariates": np.array(removed, dtype=str)}
    fields.uns["archetypes"] = _to_input_coordinates(simplex.archetypes, space, source)
    return writer.write(fields, params)


def _check_device(device: str | None) -> None:
    if device is not None:
        from cytostate._methods.archetypes.training import check_device

        check_device(device)


def _remove_covariates(
    container: Container,
    source: InputEmbedding,
    terms: dict[str, Any],
    library_sizes: LibrarySizes | None,
    n_pcs: int,
    rng: np.random.Generator,
    threads: ThreadExecutor,
) -> tuple[CovariateProjection, Array, Array]:
    """Return the fitted projection, the projected cells, and a mask of the cells with a positive library size."""
    is_usable = np.ones(len(source.embedding), dtype=bool) if library_sizes is None else library_sizes.totals > 0
    if source.has_counts is not None:
        is_usable &= source.has_counts
    if not is_usable.any():
        raise InputError(f"{source.origin} is all zero. Name the matrix or embedding to use with layer= or use_rep=.")
    design = build_design(container, source.mask, terms, None if library_sizes is None else library_sizes.totals)
    rows = slice(None) if is_usable.all() else is_usable
    fixed_effects = np.empty((0, source.embedding.shape[1]))
    if library_sizes is not None and terms.get("0", {}).get("kind") == LIBRARY_SIZE_COVARIATE:
        fixed_effects = estimate_library_size_effects(
            source.embedding,
            library_sizes.totals,
            partial(compute_library_size_terms, terms["0"]),
            None if library_sizes.counts is None else library_sizes.counts.rows,
            source.embed_counts,
            rng,
            threads,
        )
    space = fit_covariate_projection(source.embedding[rows], design[rows], fixed_effects, n_pcs, rng)
    return space, space.transform_embedding(source.embedding, design), is_usable


def _resolve_candidates(n_archetypes: int | Iterable[int] | None, n_cells: int, n_dims: int) -> list[int]:
    maximum, reason = min(
        (n_cells // _CELLS_PER_ARCHETYPE, f"each needs {_CELLS_PER_ARCHETYPE} cells, and there are {n_cells:,}"),
        (n_dims + 1, f"the fit has {n_dims} dimensions (see n_pcs), which hold {n_dims + 1} archetypes at most"),
        (_MAX_ARCHETYPES, f"the limit is {_MAX_ARCHETYPES}"),
    )
    return resolve_component_counts("n_archetypes", n_archetypes, _CANDIDATES, maximum=maximum, reason=reason)


def _count_dimensions(points: Array, source: InputEmbedding) -> int:
    magnitude = np.abs(source.embedding).max(initial=0) + np.abs(source.basis.mean).max(initial=0)
    rank = count_varying_dimensions(points, magnitude)
    if rank == 0:
        raise InputError(
            f"All cells are the same in {source.origin} after the covariates are removed, so there are no "
            "archetypes to find. Pass more genes or other cells, or fewer covariates."
        )
    return rank


def _report_selection(selection: ArchetypeCountSelection) -> pd.DataFrame:
    k = selection.selected
    if selection.is_at_limit:
        warn_user(
            f"The selection stopped at its largest candidate, n_archetypes={k}, which leaves more than noise. "
            "Pass larger candidates, or fit one lineage at a time with mask_obs."
        )
    elif selection.is_clustered:
        warn_user(
            f"The cells form separate clusters or thin branches, not a filled simplex, so n_archetypes={k} reflects "
            "only their number of dimensions. Set n_archetypes, or fit one lineage at a time with mask_obs."
        )
    logger.info("Selected n_archetypes=%d.", k)
    columns = {"variance_ratio": selection.variance_ratio, "error": selection.error, "threshold": MAX_VARIANCE_RATIO}
    return pd.DataFrame({"k": selection.k, **columns, "chosen": selection.k == k})


def _build_components(
    source: InputEmbedding,
    space: CovariateProjection,
    terms: dict[str, Any],
    simplex: ArchetypeModel,
    affinities: Array,
    mask: Array,
) -> Components:
    archetypes, basis = space.inverse_transform(simplex.archetypes), source.basis
    expression = basis.loadings @ archetypes.T + basis.mean[:, None]
    if source.gene_scaling is not None:
        expression = expression * source.gene_scaling[1][:, None] + source.gene_scaling[0][:, None]
    return Components(
        names=[f"Archetype_{j + 1}" for j in range(len(archetypes))],
        weights_kind="simplex",
        weights=affinities,
        mask=mask,
        genes=source.genes,
        loadings=expression,
        scores=basis.loadings @ (archetypes - space.origin).T,
        model={"recipe": deepcopy(source.preprocessing), "covariates": terms, "space": space, "simplex": simplex},
    )


def _build_diagnostics(analysis: ArchetypeAnalysis, cells: pd.Index) -> dict[str, Any]:
    fit = analysis.fit
    return {
        "network_weight": fit.simplex.network_weight,
        "continuity": fit.continuity,
        "curvature": fit.curvature,
        "variance_explained": analysis.variance_explained,
        "extrema": cells[fit.extrema].to_numpy(dtype=str),
    }


def _to_input_coordinates(archetypes: Array, space: CovariateProjection, source: InputEmbedding) -> Array:
    """Map archetypes to the embedding or matrix that was read; for a PCA of counts, keep the space of the fit."""
    if isinstance(source.preprocessing, LogCountPreprocessing):
        return archetypes
    embedded = space.inverse_transform(archetypes)
    return embedded if source.origin.startswith(".obsm") else embedded @ source.basis.loadings.T + source.basis.mean
