"""`tl.titan`: topic modelling of gene expression or chromatin accessibility."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._data.gene_names import find_genes_in_order
from cytostate._data.matrix import InputScale
from cytostate._domain.coordinates import Coordinates, read_coordinates
from cytostate._errors import InputError
from cytostate._messages import logger, track_progress, warn_user
from cytostate._methods.topics import gibbs, selection
from cytostate._methods.topics.initialization import TopicInitializer
from cytostate._methods.topics.lda import TopicModel, fit_topics
from cytostate._methods.topics.scores import compute_cell_scores, compute_gene_scores, compute_perplexity
from cytostate._methods.topics.spatial import SpatialRegions, add_regions, find_regions
from cytostate._methods.topics.tokenize import Transform
from cytostate._methods.topics.tokens import get_cell_totals, pack_rows
from cytostate._numerics.blocks import Array
from cytostate._numerics.clr import Margin
from cytostate._numerics.row_blocks import RowBlocks
from cytostate._results.components import Components, build_component_fields, list_component_fields
from cytostate._results.keys import get_batch_factors_key, get_theta_key
from cytostate._results.serialization import serialize_params
from cytostate._results.store import Writer, expand_to_all_obs
from cytostate._validation import check_choice, check_count, check_memory, resolve_component_counts

from .corpus import Corpus, expand_factors, get_default_transform, read_corpus, warn_of_empty_cells

_ALPHA_SUM = 50
_TOP_GENES = 5000
_ARRAYS_PER_FIT = 5  # (n_cells, n_topics) arrays that exist simultaneously


@public_function
def titan(
    data: Data,
    n_topics: int | Iterable[int] | None = None,
    *,
    batch_key: str | None = None,
    n_top_genes: int | Literal["auto"] | None = "auto",
    alpha: float | None = None,
    beta: float = 0.1,
    transform: Transform | Literal["auto"] = "auto",
    per: Margin = "gene",
    n_passes: int = 30,
    sampler: Literal["gibbs"] | None = None,
    n_sweeps: int = 50,
    spatial_key: str | None = None,
    n_regions: int = 50,
    spatial_weight: float = 0.05,
    sample_key: str | None = None,
    mod: str | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    input_scale: InputScale = "auto",
    mask_obs: Mask = None,
    mask_var: Mask = None,
    key_added: str = "titan",
    copy: bool = False,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
) -> "Data | None":
    """Fit a topic model (latent Dirichlet allocation) to find programs of co-expressed genes or co-accessible peaks.

    This is TITAN, of Ors et al. (2022, Nucleic Acids Research): latent Dirichlet allocation on centred log-ratios.
    It reads raw counts from `.X` or `.layers["counts"]`, else linear or invertible log values (see `input_scale`), in
    memory, backed or as a Dask array. It selects highly variable genes and transforms them.

    Parameters
    ----------
    n_topics
        The number of topics, or candidates for it. `None` tries numbers from 3 upwards, to 100 at most. The smallest
        candidate that gives 99% of the best gain on held-out cells is taken.
    batch_key
        The column of `.obs` with the batches or patients whose effect to remove. Each batch gets a multiplicative
        factor per gene, fitted jointly with the topics, and genes are selected within batches. A treatment that
        coincides with the batches is removed too.
    n_top_genes
        The number of variable genes (Seurat's "vst") or, for binary data, of the most often detected features. `None`
        keeps all that are detected. `"auto"` is 5,000, or all for binary data.
    alpha
        The prior count of each topic in each cell; by default 50 / `n_topics`. The paper's `alpha=50` pulls all cells
        towards uniform proportions.
    beta
        The prior count of each gene in each topic.
    transform
        How counts become tokens. `"clr"`: ten times the centred log-ratio, rounded. `"binary"`: one for each detected
        feature, for ATAC, which may then be normalised. `None`: the counts themselves, rounded. `"auto"` is
        `"binary"` for features that are named as peaks are (``chr1:100-200``), and else `"clr"`.
    per
        The margin of the CLR, as in :func:`cytostate.pp.clr`. The authors' code uses `"gene"`, their text `"cell"`.
    n_passes
        The number of passes of the deterministic fit. Candidates for `n_topics` get half as many. From 60,000
        cells on, they run on a random eighth of the cells (at least 20,000), followed by a sixth as many on all cells.
    sampler
        `"gibbs"` continues the fit with the paper's collapsed Gibbs sampling, on one thread, without `batch_key`.
    n_sweeps
        The number of Gibbs sweeps. The result is the mean over the second half.
    spatial_key
        Coordinates in `.obsm`, such as `"spatial"`. If given, location adds tokens, so topics tend to be compact.
    n_regions
        For spatial topics, the number of k-means regions in each sample.
    spatial_weight
        For spatial topics, the fraction of each cell's tokens that encode its location.
    sample_key
        For spatial topics, the column of `.obs` that names each tissue section.
    layer
        The layer to read. One that :func:`cytostate.pp.clr` wrote is not transformed again.

    Returns
    -------
    `None`, or the copy. Topics are ordered by size. It sets:

    `.obsm["X_titan"]`
        The cell scores: each cell's topic counts as z-scores across its topics.
    `.obsm["titan_theta"]`
        Each cell's distribution over the topics.
    `.varm["titan"]`, `.varm["titan_score"]`
        Each topic's distribution over the genes, and the scores that rank its genes.
    `.varm["titan_batch_factors"]`
        With `batch_key`: the removed factors, as genes x the batches in `.uns["titan"]["batches"]`. A gene that is not
        modelled has the factor 1.
    `.obs["titan_fit_id"]`
        The identifier of this fit.
    `.uns["titan"]`
        `names`, `params`, `input`, `model`, `n_tokens` and the training `perplexity`. If there were candidates,
        `selection` holds their held-out and training perplexity, coherence, and rate of perplexity change (`rpc`, and
        signed as `perplexity_change`). Sampling adds each sweep's `log_likelihood`. Spatial topics add `regions`
        (centres) and `region_loadings` (regions x topics).

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.tl.titan(cells, 8)
    >>> cs.get.top_genes(cells, "titan", 5).shape
    (5, 8)
    """
    params = serialize_params(locals())
    check_choice("transform", transform, ("auto", "clr", "binary", None))
    check_choice("per", per, ("gene", "cell"))
    check_choice("sampler", sampler, (None, "gibbs"))
    check_count("n_sweeps", n_sweeps)
    if sampler is not None and batch_key is not None:
        raise InputError("sampler='gibbs' has no batch factors. Omit sampler or batch_key.")
    options = _FitOptions(alpha, beta, check_count("n_passes", n_passes))
    container = Container(data, mod)
    if transform == "auto":
        transform = get_default_transform(container, layer=layer, use_raw=use_raw, mask_var=mask_var)
    if n_top_genes == "auto":
        n_top_genes = None if transform == "binary" else _TOP_GENES
    n_genes = None if n_top_genes is None else check_count("n_top_genes", n_top_genes, minimum=2)
    output_fields = [*list_component_fields(key_added), f"obsm/{get_theta_key(key_added)}"]
    output_fields += [] if batch_key is None else [f"varm/{get_batch_factors_key(key_added)}"]
    writer = Writer(container, key_added, "titan", copy=copy, output_fields=output_fields)
    mask = container.get_obs_mask(mask_obs)
    _resolve_candidates(n_topics, int(mask.sum()), n_genes or np.inf)
    groups = container.get_groups(batch_key, mask)
    batches = groups.codes if len(groups) > 1 else None
    coordinates = _read_spatial_input(container, mask, spatial_key, sample_key, n_regions, spatial_weight)
    if 2 * len(groups) > max(mask.sum(), 2):
        raise InputError(
            f"batch_key={batch_key!r} has {len(groups):,} levels among {mask.sum():,} cells, too many to fit."
        )
    selection_rng, region_rng, fit_rng = np.random.default_rng(rng).spawn(3)

    corpus = read_corpus(
        container,
        transform,
        per,
        n_genes,
        batches,
        layer=layer,
        use_raw=use_raw,
        input_scale=input_scale,
        mask_obs=mask,
        mask_var=mask_var,
        n_jobs=n_jobs,
    )
    _resolve_candidates(n_topics, int(mask.sum()), len(corpus.columns))
    blocks, regions = corpus.tokens, None
    if coordinates is not None:
        regions = find_regions(coordinates.points, coordinates.samples.get_member_indices(), n_regions, region_rng)
        blocks = _add_region_tokens(blocks, regions, spatial_weight)
    tokens = pack_rows(blocks)
    totals = tokens.map_concat(get_cell_totals)
    candidates = _resolve_candidates(n_topics, int(np.count_nonzero(totals)), len(corpus.columns))
    warn_of_empty_cells(container, mask, totals)
    if sampler is not None:
        check_memory(gibbs.BYTES_PER_TOKEN * totals.sum(), "Gibbs sampling", "Omit sampler, or use fewer cells.")

    report: dict[str, Any] = {"input": corpus.matrix.origin, "n_tokens": int(totals.sum())}
    if len(candidates) > 1:
        table = report["selection"] = _select_topic_count(
            corpus, tokens, totals, batches, candidates, options, n_topics is None, selection_rng
        )
        candidates = table["k"][table["chosen"]].tolist()
    topics = options.fit_model(tokens, batches, candidates[0], fit_rng)
    if sampler is not None:
        sweeps = track_progress(range(n_sweeps), "Gibbs sweeps")
        topics, report["log_likelihood"] = gibbs.sample_topics(tokens, topics, sweeps, n_sweeps // 2, fit_rng)
    theta = topics.theta
    report["perplexity"] = compute_perplexity(tokens, theta, topics.phi, batches, topics.batch_factors)
    if coordinates is not None and regions is not None:
        report |= _build_region_report(coordinates, regions, topics.phi[len(corpus.columns) :])

    result, n_modelled = _build_components(corpus, topics), len(corpus.columns)
    var_indices = np.flatnonzero(corpus.matrix.var_mask)[corpus.columns]
    if use_raw:
        var_indices = find_genes_in_order(result.genes, container.adata.var_names)
    varm = {}
    if batch_key is not None:
        factors = np.ones((1, n_modelled)) if topics.batch_factors is None else topics.batch_factors[:, :n_modelled]
        batch_model = {"key": batch_key, "levels": groups.labels, "factors": factors.astype(np.float32)}
        result, report["batches"] = replace(result, model={**result.model, "batches": batch_model}), groups.labels
        varm[get_batch_factors_key(key_added)] = expand_factors(factors, var_indices, container.adata.n_vars)
    fields = build_component_fields(container, key_added, result, var_indices)
    fields.varm |= varm
    fields.obsm[get_theta_key(key_added)] = expand_to_all_obs(theta, mask)
    fields.uns |= report
    return writer.write(fields, params)


@dataclass(frozen=True)
class _FitOptions:
    """Hyperparameters of the final fit and of the candidate fits."""

    alpha: float | None
    beta: float
    n_passes: int

    def __post_init__(self) -> None:
        for name, value in (("alpha", 1 if self.alpha is None else self.alpha), ("beta", self.beta)):
            # Beyond these bounds, products of probabilities underflow or overflow in float32.
            if not (isinstance(value, int | float | np.number) and 1e-6 <= value <= 1e6):
                raise InputError(f"{name} is a prior count, and must lie between 1e-6 and 1e6; got {value!r}.")

    def fit_model(
        self,
        tokens: RowBlocks,
        batches: Array | None,
        n_topics: int,
        rng: np.random.Generator,
        initializer: TopicInitializer | None = None,
    ) -> TopicModel:
        n_factors = 0 if batches is None else (batches.max() + 1) * tokens.shape[1]
        check_memory(
            4 * _ARRAYS_PER_FIT * (sum(tokens.shape) * n_topics + n_factors),
            f"Fitting {n_topics} topics",
            "Reduce n_topics, or fit a subset with mask_obs and pass the other cells to cs.tl.project.",
        )
        alpha = _ALPHA_SUM / n_topics if self.alpha is None else float(self.alpha)
        return fit_topics(tokens, n_topics, alpha, float(self.beta), self.n_passes, rng, batches, initializer)


def _resolve_candidates(n_topics: int | Iterable[int] | None, n_cells: int, n_genes: float) -> list[int]:
    reason = f"there are only {n_cells:,} cells with counts"
    if n_genes < n_cells:
        reason = f"only {n_genes:,} genes are detected and selected (see n_top_genes and mask_var)"
    return resolve_component_counts(
        "n_topics", n_topics, selection.CANDIDATES, maximum=int(min(n_cells, n_genes)), reason=reason
    )


def _select_topic_count(
    corpus: Corpus,
    tokens: RowBlocks,
    totals: Array,
    batches: Array | None,
    candidates: list[int],
    options: _FitOptions,
    stop_early: bool,
    rng: np.random.Generator,
) -> pd.DataFrame:
    if np.count_nonzero(totals) < selection.MIN_CELLS:
        raise InputError(f"Choosing n_topics needs {selection.MIN_CELLS} cells with counts. Pass an integer.")
    split = selection.split_cells(tokens, totals, batches, len(corpus.columns), corpus.matrix.threads, rng)
    initializer = TopicInitializer(split.training, split.training_batches)
    # The second half of the passes changes the held-out perplexity of all candidates little, and similarly.
    options = replace(options, n_passes=-(-options.n_passes // 2))
    table, has_gain = selection.compare_candidates(
        split,
        track_progress(candidates, "Choosing n_topics"),
        lambda k: options.fit_model(split.training, split.training_batches, k, rng, initializer),
        stop_early=stop_early,
    )
    selected = int(table["k"][table["chosen"]].iloc[0])
    logger.info("Selected n_topics=%d.", selected)
    if not has_gain:
        warn_user(
            f"No n_topics has a lower held-out perplexity than a single topic, so the {selected} topics may be noise. "
            "Check the data, and confirm any topic with cs.tl.stability."
        )
    return table


def _read_spatial_input(
    container: Container, mask: Array, spatial_key: str | None, sample_key: str | None, n_regions: int, weight: float
) -> Coordinates | None:
    if spatial_key is None:
        if sample_key is not None:
            raise InputError("sample_key only separates tissue sections, so it needs spatial_key too.")
        return None
    check_count("n_regions", n_regions, minimum=2, maximum=5000)
    if not 0 < weight < 1:
        raise InputError(f"spatial_weight is a fraction of the tokens, above 0 and below 1; got {weight!r}.")
    return read_coordinates(container, mask, sample_key, spatial_key)


def _add_region_tokens(blocks: RowBlocks, regions: SpatialRegions, weight: float) -> RowBlocks:
    n_regions, by_row = len(regions.centers), [regions.nearest, regions.weights]
    return blocks.apply(add_regions, n_regions, weight, by_row=by_row, n_cols=blocks.shape[1] + n_regions)


def _build_region_report(coordinates: Coordinates, regions: SpatialRegions, phi: Array) -> dict[str, Any]:
    table = pd.DataFrame(regions.centers, columns=["x", "y"])
    table["sample"] = np.array(coordinates.samples.labels, dtype=object)[regions.samples]
    return {"regions": table, "region_loadings": phi / phi.sum(axis=0), **coordinates.origin}


def _build_components(corpus: Corpus, topics: TopicModel) -> Components:
    gene_model = replace(topics, gene_counts=topics.gene_counts[: len(corpus.columns)])  # without any regions
    return Components(
        names=[f"Topic_{k + 1}" for k in range(topics.cell_counts.shape[1])],
        weights_kind="zscore",
        weights=compute_cell_scores(topics.cell_counts),
        mask=corpus.matrix.obs_mask,
        genes=corpus.matrix.genes[corpus.columns],
        loadings=gene_model.phi,
        scores=compute_gene_scores(gene_model.gene_counts),
        model={"tokenizer": corpus.tokenizer, "alpha": topics.alpha, "beta": topics.beta},
    )
