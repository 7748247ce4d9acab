"""XDec-SM: the proportions of cell types and states in bulk samples."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._data.gene_names import find_genes
from cytostate._data.matrix import InputScale, get_lossless_dtype, read_matrix
from cytostate._errors import InputError
from cytostate._messages import warn_user
from cytostate._methods.deconvolution.model import Deconvolution, DeconvolutionOptions
from cytostate._methods.deconvolution.published import PaperReference, deconvolve_published
from cytostate._methods.deconvolution.reference_free import deconvolve_reference_free
from cytostate._methods.deconvolution.reference_guided import deconvolve_guided
from cytostate._methods.deconvolution.stability import SUBSET_FRACTION
from cytostate._methods.deconvolution.transform import Quantile
from cytostate._methods.deconvolution.unknown import extend_signature
from cytostate._numerics.blocks import Array
from cytostate._results.components import Components, build_component_fields, list_component_fields
from cytostate._results.keys import get_error_key
from cytostate._results.serialization import serialize_params, serialize_value
from cytostate._results.store import Writer
from cytostate._validation import check_choice, check_count, resolve_component_counts

from .diagnostics import add_diagnostics, build_label_table, name_components
from .inputs import MIN_TRANSCRIPTOME_GENES, find_gene_indices, is_panel, mask_missing_genes, read_samples
from .reference import MAX_COMPONENTS, BulkReference, read_reference

_CANDIDATES = range(2, 13)


@public_function
def xdec(
    data: Data,
    n_components: int | Sequence[int] | None = None,
    *,
    reference: AnnData | pd.DataFrame | None = None,
    reference_key: str | None = None,
    states: Mapping[str, int] | None = None,
    cell_sizes: Mapping[str, float] | pd.Series | None = None,
    flavor: Literal["guided", "paper"] = "guided",
    genes: Sequence[str] | None = None,
    extra_genes: Sequence[str] | None = None,
    n_top_genes: int | None = None,
    normalize: bool | None = None,
    quantile: Quantile = None,
    pairs: Sequence[tuple[str, str]] | None = None,
    n_markers: int = 50,
    max_pvalue: float = 0.05,
    pool_size: int | None = None,
    anchors: bool | None = None,
    n_starts: int = 5,
    n_bootstrap: int = 100,
    mod: str | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    input_scale: InputScale = "auto",
    reference_layer: str | None = None,
    reference_scale: InputScale = "auto",
    gene_symbols: str | None = None,
    reference_gene_symbols: str | None = None,
    mask_obs: Mask = None,
    mask_var: Mask = None,
    key_added: str = "xdec",
    copy: bool = False,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
) -> "Data | None":
    """Estimate cell type and cell state proportions in bulk samples by deconvolution (XDec-SM; Murillo et al. 2023).

    The samples and the reference are read on a linear scale: counts, TPM or array intensities. They need not share a
    unit or a platform. Genes that are NaN in any sample are left out. Proportions are fractions of a sample's RNA,
    unless `cell_sizes` is passed.

    Parameters
    ----------
    n_components
        The number of components, or candidates among which the largest stable one is taken. By default there is one
        for each class or state of the reference; without a reference the candidates are 2 to 12. Components beyond
        those of the reference hold the unknown content, such as the malignant cells of a tumour.
    reference
        Single cells, pure profiles, or a signature matrix with a row for each class. Genes are in the columns.
    reference_key
        The column of `reference.obs` that holds the classes. Observations without a class are left out. A signature
        matrix needs none: its rows name the classes.
    states
        How many states to split a class into, as in ``{"malignant": 3}``. They do not change any class's total.
    cell_sizes
        The RNA per cell of each class, in any unit, which turns RNA fractions into cell fractions. Unknown content
        gets their mean.
    flavor
        `"guided"` models linear mixing: robust regression on the reference's marker genes or, without a reference, a
        non-negative matrix factorization. `"paper"` is the published method: a factorization of transformed values,
        for which the reference only selects the genes and labels the components.
    genes
        The informative genes, in place of those selected from the reference or from the cohort.
    extra_genes
        Genes to add to the informative ones, such as PAM50.
    n_top_genes
        The number of informative genes to select, unless the paper's t-tests select them. By default 100 for each
        class; without a reference 500, or 1,000 for the paper's method.
    normalize
        Divide each sample, and each class of the reference, by its total. By default that is done unless the matrix
        is a panel (normalized values of fewer than 5,000 genes, such as a signature), whose totals are not library
        sizes. With `False` and single cells as the reference, the proportions are cell fractions.
    quantile
        For the paper's method, which it selects if there is no reference: give all `"genes"` the same distribution,
        as the published analysis did, or all `"samples"`.
    pairs
        For `flavor="paper"`: pairs of classes to test against each other, besides each class against the rest.
    n_markers
        For `flavor="paper"`: the number of genes taken from each end of each comparison.
    max_pvalue
        For `flavor="paper"`: the p-value below which a gene may be taken.
    pool_size
        For `flavor="paper"`: the number of cells in a pool, as in :func:`cytostate.pp.pseudobulk`. By default 5 if
        the median class has 20 observations or more, else 1.
    anchors
        For `flavor="paper"`: fit the reference along with the samples. By default, as in the paper, pure profiles
        are, and pools of cells are not.
    n_starts
        The number of random starts of a factorization, or of the clustering into states. The best is kept.
    n_bootstrap
        The number of draws for the intervals of a factorization. With 0, no fit stores intervals.
    reference_layer
        The layer of the reference to read.
    reference_gene_symbols
        The column of `reference.var` whose names are matched.

    Returns
    -------
    `None`, or the changed copy. With the default key it writes:

    - `.obsm["X_xdec"]`: the proportions, samples x components. Rows sum to 1.
    - `.obsm["xdec_lower"]`, `.obsm["xdec_upper"]`: intervals, of the `interval_kind` in `.uns["xdec"]`.
      `"empirical"`, for a guided fit with a reference: calibrated to hold about 90% of the measured proportions in
      real cohorts. `"conditional"`, for a factorization: 95% bootstrap intervals that take the profiles as exact, and
      so do not bound the true proportion.
    - `.obs["xdec_error"]`: each sample's relative residual in the informative genes. In a guided fit it is measured
      on logarithms against the reference: 0 is a perfect fit, and at 1 the reference fits no better than a constant.
    - `.obs["xdec_fit_id"]`: the hash of the model.
    - `.varm["xdec"]`: the profiles, in counts per million or, for `flavor="paper"`, on its scale from 0 to 1.
    - `.varm["xdec_score"]`: each gene's specificity for each component.
    - `.var["xdec_informative"]`: the genes that were fitted.
    - `.uns["xdec"]`: `names`, `rss`, `explained_variance` (and `_uncentered`, the paper's measure), `n_iterations`,
      `n_agreeing_starts`, the `model`; with a reference, `labels` (each component's correlation with each class);
      for a guided fit, `reference_correlation` (of the mean sample with its fit, on logarithms of all shared genes);
      with candidates, `selection`.

    Examples
    --------
    >>> import cytostate as cs
    >>> bulk, cells = cs.datasets.bulk_mixtures()
    >>> cs.tl.xdec(bulk, reference=cells, reference_key="cell_type")
    >>> cs.get.weights(bulk, "xdec").columns.tolist()
    ['Type_1', 'Type_2', 'Type_3', 'Type_4']
    """
    params = serialize_params(locals())
    check_choice("flavor", flavor, ["guided", "paper"])
    check_choice("quantile", quantile, [None, "genes", "samples"])
    is_guided = reference is not None and flavor == "guided"
    _check_unused_arguments(params, has_reference=reference is not None, is_guided=is_guided)
    for name in ("n_markers", "n_starts", *(name for name in ("n_top_genes", "pool_size") if params[name] is not None)):
        check_count(name, params[name])
    check_count("n_bootstrap", n_bootstrap, minimum=0, maximum=10_000)
    container = Container(data, mod)
    informative_key = f"{key_added}_informative"
    output_fields = [*list_component_fields(key_added), f"obs/{get_error_key(key_added)}", f"var/{informative_key}"]
    writer = Writer(container, key_added, "xdec", copy=copy, output_fields=output_fields)
    matrix = read_matrix(
        container,
        "linear",
        layer=layer,
        use_raw=use_raw,
        input_scale=input_scale,
        mask_obs=mask_obs,
        mask_var=mask_missing_genes(container, layer, use_raw, mask_obs, mask_var, n_jobs),
        gene_symbols=gene_symbols,
        dtype=get_lossless_dtype(container, layer, use_raw),
        n_jobs=n_jobs,
    )
    classes, n_states, columns = None, np.zeros(0, dtype=np.int64), np.arange(len(matrix.genes))
    if reference is not None:
        read_options = {
            "layer": reference_layer,
            "input_scale": reference_scale,
            "gene_symbols": reference_gene_symbols,
        }
        classes = read_reference(reference, reference_key, container, matrix, **read_options)
        n_states, columns = classes.resolve_states(states), classes.bulk_columns
        is_short_signature = reference_key is None and reference.shape[1] < MIN_TRANSCRIPTOME_GENES
        if (
            is_guided
            and is_short_signature
            and not classes.is_panel
            and normalize is None
            and reference_scale == "auto"
        ):
            warn_user(
                f"The signature holds integers of {reference.shape[1]:,} genes, so each class was divided by its "
                "total, as for summed counts (reference_scale='counts'). If the classes share a unit, such as "
                "rounded TPM, pass reference_scale='linear'."
            )
    candidates = _resolve_candidates(n_components, (matrix.rows.shape[0], len(columns)), n_states, is_guided=is_guided)
    if classes and classes.is_panel and is_guided and candidates[-1] > n_states.sum():
        # Unknown content is a fraction of all RNA, so the genes outside a signature count too.
        columns = np.arange(len(matrix.genes)) if len(matrix.genes) >= MIN_TRANSCRIPTOME_GENES else columns
    bulk, gene_names = read_samples(container, matrix, columns), matrix.genes[columns]
    identifiers = matrix.identifiers.iloc[columns]
    options = DeconvolutionOptions(
        candidates=candidates,
        genes=None if genes is None else find_gene_indices("genes", genes, identifiers),
        extra_genes=find_gene_indices("extra_genes", extra_genes, identifiers),
        n_top_genes=n_top_genes,
        normalize=(is_guided or not is_panel(matrix)) if normalize is None else normalize,
        n_starts=n_starts,
        n_bootstrap=n_bootstrap,
        rng=np.random.default_rng(rng),
        threads=matrix.threads,
    )
    extra_model: dict[str, Any] = {}
    if classes and is_guided:
        fit, extra_model = _fit_guided(bulk, classes, n_states, cell_sizes, normalize, options)
    elif classes:
        pools, codes, pool_size = classes.pool_observations(pool_size)
        anchors = pool_size == 1 if anchors is None else anchors
        profiles = PaperReference(pools, codes, classes.resolve_pairs(pairs), n_markers, max_pvalue, anchors)
        fit = deconvolve_published(bulk, profiles, quantile, options)
    elif flavor == "paper" or quantile is not None:
        fit = deconvolve_published(bulk, None, quantile, options)
    else:
        fit = deconvolve_reference_free(bulk, options)

    names = name_components(fit.classes, classes.names if classes else [])
    model = serialize_value(fit.model) | extra_model
    result = Components(names, "simplex", fit.proportions, matrix.obs_mask, gene_names, fit.loadings, fit.scores, model)
    var_indices = np.flatnonzero(matrix.var_mask)[columns]
    if use_raw:
        var_indices = find_genes(container.adata.raw.var_names[var_indices], container.adata.var_names)
    fields = build_component_fields(container, key_added, result, var_indices)
    add_diagnostics(fields, key_added, fit, matrix.obs_mask)
    fields.var[informative_key] = np.isin(np.arange(container.adata.n_vars), var_indices[fit.informative])
    fields.uns["input"] = matrix.origin
    if classes:
        fields.uns |= {"reference_input": classes.origin, "labels": build_label_table(fit, names, classes.names)}
    return writer.write(fields, params)


def _fit_guided(
    bulk: Array,
    reference: BulkReference,
    n_states: Array,
    cell_sizes: Mapping[str, float] | pd.Series | None,
    normalize: bool | None,
    options: DeconvolutionOptions,
) -> tuple[Deconvolution, dict[str, Any]]:
    """Return the guided fit, and the entries that its stored model has besides the fields of `GuidedModel`."""
    sizes = reference.resolve_cell_sizes(cell_sizes)
    totals = reference.average_by_class(reference.library_sizes)
    # Explicit cell sizes replace those that `normalize=False` takes from the reference's totals.
    is_default_unit = normalize is None or (not normalize and cell_sizes is not None)
    uses_reference_unit = reference.is_panel if is_default_unit else not normalize
    guided = reference.summarize_classes(n_states, sizes * totals if uses_reference_unit else sizes, options.rng)
    if bulk.shape[1] > len(reference.bulk_columns):
        warn_user(
            "Unknown content is estimated with a signature, which is taken to be in TPM. If it is in another unit, "
            "such as array intensities, leave n_components out or pass a reference of all genes."
        )
        fractions = reference.average_by_class(reference.totals) / 1e6
        profiles = extend_signature(guided.profiles, fractions, reference.bulk_columns, bulk.mean(axis=0))
        guided = replace(guided, profiles=profiles, sizes=sizes, observations={})
        options = replace(options, genes=reference.bulk_columns if options.genes is None else options.genes)
    fit = deconvolve_guided(bulk, guided, options)
    if uses_reference_unit and not reference.is_panel:
        sizes = sizes * totals
    states = {str(state_model.class_index): state_model for state_model in fit.states}
    return fit, {"states": states, "cell_sizes": np.append(sizes, sizes.mean())[fit.classes]}


def _check_unused_arguments(params: Mapping[str, Any], *, has_reference: bool, is_guided: bool) -> None:
    """Raise `InputError` for an argument that the selected flavor would ignore."""
    paper_arguments, guided_arguments = ["pairs", "pool_size", "anchors"], ["states", "cell_sizes"]
    if not has_reference:
        unused = ["reference_key", "reference_layer", *guided_arguments, *paper_arguments]
        hint = "needs a reference. Pass reference="
    elif is_guided:
        unused, hint = ["quantile", *paper_arguments], "belongs to the published method. Pass flavor='paper'"
    else:
        unused, hint = guided_arguments, "belongs to the guided fit. Pass flavor='guided'"
    for name in unused:
        if params[name] is not None:
            raise InputError(f"{name} {hint}, or leave {name} out.")


def _resolve_candidates(
    requested: int | Sequence[int] | None, shape: tuple[int, int], n_states: Array, *, is_guided: bool
) -> list[int]:
    """Return the ascending candidates for the number of components that the `shape` of the bulk permits."""
    (n_samples, n_genes), n_reference = shape, int(n_states.sum())
    if requested is None and n_reference:
        requested = n_reference
    if not isinstance(requested, int | np.integer):
        n_samples = round(SUBSET_FRACTION * n_samples)
    # One sample is enough for the classes of a guided fit and one unknown component.
    n_free = n_reference + 1 if is_guided else n_reference
    maximum, reason = min(
        (n_genes, f"there are only {n_genes} genes"),
        (MAX_COMPONENTS, f"the limit is {MAX_COMPONENTS}"),
        (n_samples - 1 + n_free, f"only {n_samples} samples are fitted"),
    )
    counts = resolve_component_counts("n_components", requested, _CANDIDATES, maximum=maximum, reason=reason)
    if is_guided and counts[0] < n_reference:
        raise InputError(
            f"n_components={counts[0]} is fewer than the {n_reference} classes and states of the reference. "
            "Leave n_components out, merge or drop classes, or pass flavor='paper'."
        )
    return counts
