"""Gene set enrichment of components and of marker tables."""

from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy import sparse

from cytostate._api import public_function
from cytostate._data.container import Container, Data
from cytostate._data.gene_names import (
    MATCHING_HINT,
    find_gene_pairs,
    format_gene_names,
    get_display_names,
    is_ensembl_id,
)
from cytostate._errors import InputError
from cytostate._messages import format_items, track_progress
from cytostate._methods.enrichment.gsea import compute_normal_scores, rank_genes, run_gsea
from cytostate._methods.enrichment.overlap import MIN_OVERLAP, compute_overrepresentation, is_strong_overlap
from cytostate._numerics.blocks import Array
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._numerics.statistics import build_membership_matrix, compute_fdr
from cytostate._results.serialization import serialize_params
from cytostate._results.store import Fields, Writer
from cytostate._validation import check_choice, check_count
from cytostate.tl._gene_sets import GeneSets, read_gene_sets

from .peak_sets import find_overlapping_peaks, get_bed_paths
from .rankings import GeneRankings, read_gene_rankings

_N_TOP_GENES, _N_TOP_PEAKS = 50, 500
_MAX_GSEA_SIZE = 500
_MAX_DROPPED_FRACTION = 0.1  # some genes never had a symbol


@public_function
def enrich(
    data: Data,
    key: str,
    gene_sets: GeneSets | Mapping[str, Path] | Sequence[str | Path],
    *,
    method: Literal["ora", "gsea"] = "ora",
    n_genes: int | None = None,
    min_size: int = 3,
    max_size: int | None = None,
    n_background: int | None = None,
    normal_scores: bool | None = None,
    gene_symbols: str | None = None,
    mod: str | None = None,
    key_added: str | None = None,
    copy: bool = False,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
) -> "Data | None":
    """Test gene sets for enrichment in each component, by over-representation analysis (ORA) or by GSEA.

    The background is the genes of the model, since no other gene could have been ranked. With sets of
    transcription-factor targets or with ChIP-seq peaks, ORA is the TF enrichment of the TITAN paper.

    Parameters
    ----------
    key
        A component result, or a table from :func:`~cytostate.tl.markers`, :func:`~cytostate.tl.archetype_markers` or
        :func:`~cytostate.tl.coexpression`.
    gene_sets
        The name of a collection in :func:`~cytostate.datasets.load_gene_sets`, such as `"hallmark"`; a GMT file;
        ``{name: genes}``; a table with a column of genes per set; or decoupler's long table with the columns `source`
        and `target`. For a fit on peaks, also a BED or narrowPeak file, or a list or dict of them: each defines the
        set of peaks that overlap it.
    method
        `"ora"` applies the hypergeometric test to the top genes. `"gsea"` applies pre-ranked GSEA (Subramanian et al.
        2005) to all genes, ranked by their component scores or by the table's `score`, `effect` or `rho`. Its
        p-values are estimated as by fgsea, down to 1e-10.
    n_genes
        The maximum number of top genes: those with a positive score or, in a table, significantly up-regulated. By
        default 50, or 500 peaks for BED files.
    min_size
        Sets with fewer genes in the background are not tested.
    max_size
        Sets with more genes in the background are not tested. By default 500 for GSEA, and no limit for ORA.
    n_background
        For ORA, assume a background of this size and count all genes of each set. The TITAN authors use the whole
        genome, which makes the p-values anti-conservative.
    normal_scores
        For GSEA, weight each gene by the normal quantile of its rank instead of by its score. By default true for
        components, whose scores are so heavy-tailed that a single gene would determine the result, and false for
        tables.
    gene_symbols
        The only column of `.var` to match on, such as the nearest gene of each peak. Features without a value are
        left out. By default, `.var_names` and the standard identifier columns are matched.

    Returns
    -------
    `None`, or the copy. It sets in `.uns["<key>_enrich"]`:

    `table`
        A row per `component` and `gene_set`, best first within each component: the `overlap` of the `n_top` top genes
        with the set's `set_size` genes in the background (of `n_listed` in all), its `fold_enrichment` and `genes`
        (joined by commas), the `pvalue`, and the `fdr` over the whole table. GSEA adds the enrichment score `es`,
        the normalized `nes` and the `leading_edge` genes; sets with a negative `es` come last.
    `ranking`, `members`
        For GSEA, the ranked `gene` and `metric` of each `component`, and each `gene_set` with its `gene`.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.tl.titan(cells, 6)
    >>> cs.tl.enrich(cells, "titan", {"cytotoxic": ["NKG7", "GNLY", "GZMB", "GZMA", "PRF1", "CST7"]})
    >>> int(cells.uns["titan_enrich"]["table"]["overlap"].max())
    6
    """
    params = serialize_params(locals() | {"gene_sets": str(gene_sets) if isinstance(gene_sets, str | Path) else None})
    check_choice("method", method, ("ora", "gsea"))
    if method == "gsea" and n_background is not None:
        raise InputError("n_background applies only to method='ora'. Leave it out for GSEA.")
    container, bed_paths = Container(data, mod), get_bed_paths(gene_sets)
    writer = Writer(container, key_added or f"{key}_enrich", "enrich", copy=copy, parents=key)
    n_top = (_N_TOP_PEAKS if bed_paths else _N_TOP_GENES) if n_genes is None else check_count("n_genes", n_genes)
    rankings = read_gene_rankings(container, key, n_top)
    codes, background = _build_background(container, rankings.features, gene_symbols)
    gene_names = get_display_names(background)

    if bed_paths:
        set_names = list(bed_paths)
        members = [find_overlapping_peaks(gene_names, path) for path in bed_paths.values()]
        membership, n_listed = build_membership_matrix(members, len(background)), np.array([len(m) for m in members])
        hint = "Check that the BED files and the peaks use the same genome assembly."
    else:
        sets = read_gene_sets(gene_sets, "gene_sets")
        set_names, (membership, n_listed) = list(sets), _match_gene_sets(sets, background)
        _check_dropped_genes(container, gene_names, membership, key)
        hint = f"In the sets: {format_items(chain(*sets.values()), 4)}. In the data: {format_items(gene_names, 4)}. "
        hint += MATCHING_HINT
    sizes = np.diff(membership.indptr)
    if (sizes < check_count("min_size", min_size)).all():
        raise InputError(f"No gene set has {min_size} genes among the {len(background):,} of {key!r}. {hint}")
    default_size = _MAX_GSEA_SIZE if method == "gsea" else len(background)
    size_limit = default_size if max_size is None else check_count("max_size", max_size)
    size_limit = min(size_limit, len(background) - (method == "gsea"))
    if len(tested := np.flatnonzero((sizes >= min_size) & (sizes <= size_limit))) == 0:
        raise InputError(f"No gene set has {min_size} to {size_limit} genes in the background. Increase max_size.")
    if n_background is not None:
        sizes = np.maximum(sizes, n_listed)
        check_count("n_background", n_background, minimum=max(int(sizes.max()), n_top))

    entry: dict[str, Any] = {"n_background": n_background or len(background)}
    top_genes = build_membership_matrix([codes[top] for top in rankings.top_features], len(background))
    membership, tested_names = membership[tested], np.array(set_names, dtype=object)[tested]
    table = compute_overrepresentation(top_genes, membership, sizes[tested], entry["n_background"], gene_names)
    table.insert(0, "gene_set", np.tile(tested_names, len(rankings.names)))
    table.insert(0, "component", np.repeat(np.array(rankings.names, dtype=object), len(tested)))
    table["n_listed"] = np.tile(n_listed[tested], len(rankings.names))
    sort_keys = [table["pvalue"]]
    if method == "gsea":
        is_normalized = rankings.is_component_result if normal_scores is None else normal_scores
        statistics = _collapse_statistics(rankings, codes, key)
        columns, orders, metrics = _run_gsea(statistics, membership, gene_names, is_normalized, rng, n_jobs)
        table = table.assign(**columns)
        sort_keys = [-table["nes"].abs(), table["pvalue"], table["es"] < 0]
        genes = pd.Categorical(background.iloc[:, 0].astype(str))
        components = pd.Categorical(rankings.names, rankings.names).repeat(len(genes))
        entry["ranking"] = pd.DataFrame({"component": components, "gene": genes[orders], "metric": metrics})
        member_sets = pd.Categorical(tested_names).repeat(sizes[tested])
        entry["members"] = pd.DataFrame({"gene_set": member_sets, "gene": genes[membership.indices]})
    table.insert(table.columns.get_loc("pvalue") + 1, "fdr", compute_fdr(table["pvalue"].to_numpy()))
    order = np.lexsort((*sort_keys, np.arange(len(table)) // len(tested)))
    return writer.write(Fields(uns=entry | {"table": table.take(order).reset_index(drop=True)}), params)


def select_best_gene_sets(entry: Mapping[str, Any], max_fdr: float, min_overlap: float = MIN_OVERLAP) -> pd.DataFrame:
    """Return each component's best enriched row of a `tl.enrich` result, preferring those marked `is_strong`."""
    table = entry["table"]
    table = table[(table["fdr"] <= max_fdr) & (table.get("es", 1) > 0)]
    overlap, n_top, set_size = table[["overlap", "n_top", "set_size"]].to_numpy().T
    n_listed = table.get("n_listed", table["set_size"]).to_numpy()  # absent from results of version 0.1
    table = table.assign(
        is_strong=is_strong_overlap(overlap, n_top, set_size, n_listed, entry["n_background"], min_overlap)
    )
    return table.sort_values(["is_strong", "pvalue"], ascending=[False, True]).drop_duplicates("component")


def _build_background(container: Container, features: Array, gene_symbols: str | None) -> tuple[Array, pd.DataFrame]:
    """Return the background index of each feature or -1, and the identifier table of the background.

    Features with the same name in `gene_symbols` form one background gene.
    """
    identifiers = container.look_up_gene_identifiers(features)
    if gene_symbols is not None:
        column = container.get_var_column(gene_symbols)
        symbols = np.where(column.isna() | column.isin([""]), np.nan, format_gene_names(column))
        # A table of tests may already name its genes by this column.
        indices = container.find_genes(features)
        names = np.where(indices >= 0, symbols[indices], np.where(pd.Index(features).isin(symbols), features, np.nan))
        identifiers = pd.DataFrame({"name": names}, dtype=object)
    codes = pd.factorize(identifiers["name"])[0]
    return codes, identifiers.dropna(subset="name").drop_duplicates("name", ignore_index=True)


def _match_gene_sets(sets: Mapping[str, list[str]], background: pd.DataFrame) -> tuple[sparse.csr_array, Array]:
    """Return the binary sets x background matrix, and the number of genes that each set lists.

    A listed gene matches all of its best matches, such as the mouse paralogs of one human gene.
    """
    n_listed = np.array([len(genes) for genes in sets.values()])
    codes, listed_genes = pd.factorize(np.array(list(chain(*sets.values())), dtype=object))
    pairs = find_gene_pairs(listed_genes, background)
    shape = len(listed_genes), len(background)
    matches = sparse.csr_array((np.ones(len(pairs), np.int64), (pairs["query"], pairs["available"])), shape)
    membership = build_membership_matrix(np.split(codes, np.cumsum(n_listed)[:-1]), len(listed_genes)) @ matches
    return membership.sign(), n_listed


def _check_dropped_genes(container: Container, gene_names: Array, membership: sparse.csr_array, key: str) -> None:
    """Raise `InputError` if the sets match by symbol, and a gene subset removed the symbols of background genes."""
    is_id = is_ensembl_id(gene_names)
    if is_id.any() and membership.nnz and not is_id[membership.indices].any():
        dropped = gene_names[is_id][container.find_genes(gene_names[is_id]) < 0]
        if len(dropped) > _MAX_DROPPED_FRACTION * len(gene_names):
            raise InputError(
                f"{len(dropped):,} genes of {key!r}, such as {dropped[0]!r}, are no longer in .var, so their symbols "
                "are unknown. Run cs.tl.enrich before subsetting the genes, or set .raw first."
            )


def _collapse_statistics(rankings: GeneRankings, codes: Array, key: str) -> Array:
    """Return the largest statistic among the features of each background gene, as (n_background, n_rankings)."""
    if rankings.statistics is None:
        raise InputError(f"The table of {key!r} has no signed statistic to rank genes by. Use method='ora'.")
    return pd.DataFrame(rankings.statistics[codes >= 0], dtype=np.float64).groupby(codes[codes >= 0]).max().to_numpy()


def _run_gsea(
    statistics: Array,
    membership: sparse.csr_array,
    gene_names: Array,
    normal_scores: bool,
    rng: int | np.random.Generator | None,
    n_jobs: int | None,
) -> tuple[dict[str, Array], Array, Array]:
    """Return the GSEA columns of the table, and the concatenated gene orders and metrics of all rankings."""
    members = np.split(membership.indices, membership.indptr[1:-1])

    def test_ranking(statistic: Array, generator: np.random.Generator) -> tuple[Array, ...]:
        order = rank_genes(statistic, generator)
        metric, ranks = compute_normal_scores(len(order)) if normal_scores else statistic[order], np.argsort(order)
        result = run_gsea(metric, [np.sort(ranks[genes]) for genes in members], generator)
        leading_edges = [",".join(map(str, gene_names[order[edge]])) for edge in result.leading_edges]
        return order, metric, result.es, result.nes, result.pvalue, np.array(leading_edges, dtype=object)

    tasks = list(zip(statistics.T, np.random.default_rng(rng).spawn(statistics.shape[1]), strict=True))
    results = track_progress(ThreadExecutor(n_jobs).run(test_ranking, tasks), "GSEA", len(tasks))
    orders, metrics, *columns = map(np.concatenate, zip(*results, strict=True))
    return dict(zip(("es", "nes", "pvalue", "leading_edge"), columns, strict=True)), orders, metrics
