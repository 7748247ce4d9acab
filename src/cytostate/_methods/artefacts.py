"""Statistics that indicate a technical or sample-specific component."""

import re

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.matching import correlate_columns
from cytostate._numerics.statistics import compute_overlap_pvalues

# Immediate-early and heat-shock genes that tissue dissociation induces (van den Brink et al. 2017).
_STRESS = """ATF3 BTG2 CEBPD CYR61 CCN1 DNAJA1 DNAJB1 DNAJB4 DUSP1 EGR1 FOS FOSB GADD45B HSP90AA1 HSP90AB1 HSPA1A HSPA1B
HSPA6 HSPA8 HSPB1 HSPD1 HSPE1 HSPH1 IER2 IER3 JUN JUNB JUND KLF6 NR4A1 PPP1R15A RHOB SOCS3 UBC ZFP36 BAG3"""
# Replication and mitosis genes.
_CELL_CYCLE = """ASPM AURKA AURKB BIRC5 BUB1 CCNA2 CCNB1 CCNB2 CCNE2 CDC20 CDC45 CDC6 CDCA3 CDCA7 CDCA8 CDK1 CDKN3 CDT1
CENPA CENPE CENPF CENPM CENPU CKAP2 CKS1B CKS2 CLSPN DHFR DLGAP5 DTL FEN1 GINS2 GMNN GTSE1 H2AFZ H2AZ1 H4C3 HELLS
HIST1H4C HMGB2 HMMR KIAA0101 KIF11 KIF23 KIF2C MAD2L1 MCM2 MCM3 MCM4 MCM5 MCM6 MCM7 MKI67 NDC80 NUF2 NUSAP1 PCLAF PCNA
PLK1 PRC1 PTTG1 RRM1 RRM2 SMC2 SMC4 STMN1 TK1 TOP2A TPX2 TYMS UBE2C UBE2T UHRF1 ZWINT"""

_GENE_CATEGORIES = {
    "mitochondrial": re.compile(r"MT-.+", re.IGNORECASE),
    "ribosomal": re.compile(r"RP[LS]\d+[AXY]?1?|RPLP[012]|RPSA", re.IGNORECASE),
    "stress": re.compile("|".join(_STRESS.split()), re.IGNORECASE),
    "cell_cycle": re.compile("|".join(_CELL_CYCLE.split()), re.IGNORECASE),
}
_MIN_HITS, _MAX_PVALUE = 5, 1e-4


def find_gene_categories(symbols: Array, gene_indices: Array, n_genes: int) -> dict[str, Array]:
    """Return a boolean mask of shape (n_genes,) per gene category; `symbols[i]` names the gene `gene_indices[i]`."""
    return {
        category: np.isin(np.arange(n_genes), gene_indices[[bool(pattern.fullmatch(name)) for name in symbols]])
        for category, pattern in _GENE_CATEGORIES.items()
    }


def score_gene_category(is_member: Array, top_genes: Array) -> tuple[Array, Array]:
    """Return the fraction of each component's top genes in a category, and whether they are over-represented.

    `is_member` has shape (n_genes,). `top_genes` has shape (n_top, n_components) and holds gene indices, or -1.
    """
    n_top, n_hits = (top_genes >= 0).sum(axis=0), (is_member[top_genes] & (top_genes >= 0)).sum(axis=0)
    pvalues = compute_overlap_pvalues(n_hits, n_top, is_member.sum(), len(is_member))
    return n_hits / np.maximum(n_top, 1), (n_hits >= _MIN_HITS) & (pvalues < _MAX_PVALUE)


def correlate_with_library_size(weights: Array, library_sizes: Array) -> Array:
    """Return the Pearson correlation of each column of `weights` (n_obs, n_components) with log library size."""
    return correlate_columns(weights, np.log1p(library_sizes)[:, None])[:, 0]


def compute_sample_concentration(weights: Array, samples: list[Array]) -> tuple[Array, Array]:
    """Return each component's top sample, and that sample's fraction of the weight above the 90th percentile.

    `weights` has shape (n_obs, n_components), and `samples` holds row indices. Samples are weighted equally.
    """
    columns = np.ascontiguousarray(weights.T)
    excess = np.maximum(columns - np.quantile(columns, 0.9, axis=1, keepdims=True), 0)
    rates = np.stack([excess.take(members, axis=1).mean(axis=1, dtype=np.float64) for members in samples])
    return rates.argmax(axis=0), rates.max(axis=0) / np.maximum(rates.sum(axis=0), np.finfo(float).tiny)
