"""Simulated paired scRNA-seq and scATAC-seq over a treatment time course."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from cytostate._api import public_function
from cytostate._messages import ignore_library_warnings
from cytostate._numerics.blocks import Array, compute_block_slices
from cytostate._validation import check_count

from ._topics import planted_topics

if TYPE_CHECKING:
    from mudata import MuData

_HOURS = [0, 3, 24, 48]
# The Dirichlet concentration of each topic at each of those times.
_TIME_COURSES = {
    "early": [0.03, 0.8, 0.6, 0.5],
    "late": [0.03, 0.03, 0.3, 0.6],
    "resting_1": [0.6, 0.3, 0.3, 0.2],
    "resting_2": [0.6, 0.3, 0.3, 0.2],
    "resting_3": [0.6, 0.3, 0.3, 0.2],
}
_N_GENES = 1000
_N_REPLICATES = 3
_GENE_SPACING = 20_000  # bases
_N_PROGRAM_GENES, _N_OTHER_GENES = 70, 30  # in each gene set


@public_function
def multiome(n_cells: int = 1200, *, rng: int | np.random.Generator | None = 0) -> "MuData":
    """Simulate RNA and ATAC of the same cells at 0, 3, 24 and 48 hours of a treatment, in three replicates.

    Cells mix five topics, as in :func:`planted_topics`. The topic `early` is on by 3 hours, `late` rises from 24 hours,
    and three `resting` ones decline. Each of 1,000 genes has a peak at its promoter, which opens as the gene
    is expressed, and a distant peak that follows no topic.

    Parameters
    ----------
    n_cells
        The number of cells.
    rng
        A seed or a NumPy generator.

    Returns
    -------
    A MuData with sparse counts in the modalities `"rna"` and `"atac"`.

    `.obs`
        `hours` and `sample`.
    `.uns["gene_sets"]`
        A gene set for each topic: 70 genes of its program and 30 of none.
    `["rna"].var`
        Each gene's `chrom`, `start`, `end` and `strand`.
    `["rna"].obsm["true_weights"]`
        The usage of each topic, as a table whose rows sum to 1.

    Examples
    --------
    >>> import cytostate as cs
    >>> cs.datasets.multiome(120)["atac"].shape
    (120, 2000)
    """
    from mudata import MuData

    generator = np.random.default_rng(rng)
    samples = [f"{hours}h_{replicate + 1}" for hours in _HOURS for replicate in range(_N_REPLICATES)]
    sample = np.arange(check_count("n_cells", n_cells, minimum=len(samples))) * len(samples) // n_cells
    time = sample // _N_REPLICATES
    cells = pd.DataFrame(index=[f"cell_{i}" for i in range(n_cells)])
    usage = np.vstack(
        [
            generator.dirichlet(concentration, size)
            for concentration, size in zip(np.transpose([*_TIME_COURSES.values()]), np.bincount(time), strict=True)
        ]
    )
    topics = planted_topics(1, len(_TIME_COURSES), n_genes=_N_GENES, rng=generator)
    loadings, members, genes = (
        topics.varm["true_loadings"],
        topics.varm["true_genes"],
        topics.var_names.to_numpy(object),
    )

    starts = _GENE_SPACING * np.arange(1, _N_GENES + 1)
    gene_table = pd.DataFrame({"chrom": "chr1", "start": starts, "end": starts + 5000, "strand": "+"}, index=genes)
    rna = AnnData(_draw_counts(usage, loadings, 1000, generator), obs=cells.copy(), var=gene_table)
    rna.obsm["true_weights"] = pd.DataFrame(usage, cells.index, list(_TIME_COURSES))
    peaks = [f"chr1:{start}-{start + 500}" for start in np.concatenate([starts - 250, starts + 8000])]
    accessibility = np.vstack([loadings, np.full(loadings.shape, 0.5 / _N_GENES)])
    atac = AnnData(_draw_counts(usage, accessibility, 200, generator), obs=cells.copy(), var=pd.DataFrame(index=peaks))

    with ignore_library_warnings("From 0.4 .update"):  # mudata 0.3 announces its next default
        data = MuData({"rna": rna, "atac": atac})
    data.obs["hours"] = pd.Categorical.from_codes(time, _HOURS)
    data.obs["sample"] = pd.Categorical.from_codes(sample, samples)
    other_genes = genes[~members.any(axis=1)]
    data.uns["gene_sets"] = {
        name: np.append(
            generator.choice(genes[program], _N_PROGRAM_GENES, False),
            generator.choice(other_genes, _N_OTHER_GENES, False),
        )
        for name, program in zip(_TIME_COURSES, members.T, strict=True)
    }
    return data


def _draw_counts(usage: Array, loadings: Array, library_size: int, rng: np.random.Generator) -> sparse.csr_matrix:
    molecules = usage * rng.lognormal(np.log(library_size), 0.3, (len(usage), 1))
    blocks = [
        sparse.csr_matrix(rng.poisson(molecules[rows] @ loadings.T), dtype=np.float32)
        for rows in compute_block_slices(len(usage), len(loadings))
    ]
    return sparse.vstack(blocks, format="csr")
