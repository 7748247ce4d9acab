"""`tl.nearest_genes`: peak-to-gene annotation."""

import numpy as np
import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, Data
from cytostate._domain.peaks import normalize_chromosome_names, parse_peak_intervals, read_gene_intervals
from cytostate._errors import InputError
from cytostate._messages import format_items, logger
from cytostate._numerics.blocks import Array
from cytostate._results.serialization import serialize_params
from cytostate._results.store import Fields, Writer
from cytostate._validation import check_count


@public_function
def nearest_genes(
    data: Data,
    genes: pd.DataFrame,
    *,
    max_distance: int | None = None,
    mod: str | None = None,
    key_added: str = "nearest_genes",
    copy: bool = False,
) -> "Data | None":
    """Annotate each peak with its nearest gene, so that topics of chromatin accessibility can be read as gene sets.

    Afterwards, pass ``gene_symbols="nearest_genes"`` to :func:`cytostate.tl.enrich` or
    :func:`cytostate.get.top_genes`. Coordinates are parsed from names: ``chr1:100-200``, ``chr1-100-200`` or
    ``chr1_100_200``.

    Parameters
    ----------
    genes
        The genes' positions in the same genome build, with columns `chrom`, `start` and `end`, or their
        equivalents in BED, GTF and BioMart tables. Names come from a column such as `gene_name`, else the index.
        With a column `strand`, distances are to the transcription start site; without, to any part of the gene. Of a
        whole GTF, the genes and transcripts are used.
    max_distance
        Peaks that are further from any gene, in bases, get none.

    Returns
    -------
    `None`, or the copy. It sets:

    `.var["nearest_genes"]`
        The gene, as a categorical. It is missing for a peak that has none within `max_distance` on its chromosome.
    `.var["nearest_genes_distance"]`
        The distance between the two, in bases; 0 if they overlap.
    `.uns["nearest_genes"]`
        `params`, and the number of peaks that have a gene (`n_tied`).

    Examples
    --------
    >>> import anndata as ad, pandas as pd, cytostate as cs
    >>> peaks = ad.AnnData(obs=pd.DataFrame(index=["cell"]), var=pd.DataFrame(index=["chr1:100-200", "chr1:900-950"]))
    >>> genes = pd.DataFrame({"chrom": "1", "start": [250, 1000], "end": [500, 2000]}, index=["A", "B"])
    >>> cs.tl.nearest_genes(peaks, genes)
    >>> peaks.var["nearest_genes"].tolist()
    ['A', 'B']
    """
    params = serialize_params(locals())
    distance_limit = np.inf if max_distance is None else check_count("max_distance", max_distance, minimum=0)
    container = Container(data, mod)
    writer = Writer(container, key_added, "nearest_genes", copy=copy)
    peaks, targets = parse_peak_intervals(container.get_gene_names()), read_gene_intervals(genes)
    peaks_by_chromosome, genes_by_chromosome = (
        table.groupby(normalize_chromosome_names(table["chrom"])).indices for table in (peaks, targets)
    )
    if not (shared := peaks_by_chromosome.keys() & genes_by_chromosome.keys()):
        raise InputError(
            f"The peaks lie on {format_items(peaks['chrom'].unique(), 4)}, but the genes on "
            f"{format_items(targets['chrom'].unique(), 4)}. Use the same names for chromosomes in both."
        )
    peak_ends, target_ends = (table[["start", "end"]].to_numpy() for table in (peaks, targets))
    nearest, distances = np.zeros(len(peaks), dtype=np.int64), np.full(len(peaks), np.nan)
    for chromosome in shared:
        peak_rows, gene_rows = peaks_by_chromosome[chromosome], genes_by_chromosome[chromosome]
        indices, distances[peak_rows] = _find_nearest_intervals(peak_ends[peak_rows], target_ends[gene_rows])
        nearest[peak_rows] = gene_rows[indices]
    has_gene = distances <= distance_limit
    logger.info("%d of the %d peaks have a gene.", has_gene.sum(), len(has_gene))
    codes, names = pd.factorize(targets["gene"].astype(str), sort=True)
    labels = pd.Categorical.from_codes(np.where(has_gene, codes[nearest], -1), names).remove_unused_categories()
    columns = {key_added: labels, f"{key_added}_distance": np.where(has_gene, distances, np.nan)}
    return writer.write(Fields(uns={"n_tied": has_gene.sum()}, var=columns), params)


def _find_nearest_intervals(queries: Array, targets: Array) -> tuple[Array, Array]:
    """Return the index of the nearest target and its distance, for (n, 2) arrays of intervals.

    It is either the target with the largest end among those that start before the query ends, or the next to start.
    """
    order = np.argsort(targets[:, 0], kind="stable")
    starts, ends = targets[order].T
    furthest = np.maximum.accumulate(np.where(ends == np.maximum.accumulate(ends), np.arange(len(ends)), 0))
    n_started = np.searchsorted(starts, queries[:, 1], side="right")
    pair = np.stack([furthest[np.maximum(n_started - 1, 0)], np.minimum(n_started, len(starts) - 1)])
    distances = np.maximum(np.maximum(starts[pair] - queries[:, 1], queries[:, 0] - ends[pair]), 0)
    return order[np.where(distances[0] <= distances[1], *pair)], distances.min(axis=0)
