"""Separation of a xenograft matrix into its human and mouse parts."""

from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from cytostate._api import public_function
from cytostate._data.container import Container, Data
from cytostate._data.gene_names import GENOME_PREFIX
from cytostate._data.matrix import InputScale, read_matrix
from cytostate._domain.coordinates import SPATIAL
from cytostate._errors import InputError
from cytostate._messages import format_items, ignore_library_warnings, logger
from cytostate._numerics.blocks import Array
from cytostate._numerics.sparse_matmul import multiply_block

if TYPE_CHECKING:
    from mudata import MuData

_GENOMES = {"human": "GRCh|hg|human", "mouse": "GRCm|mm|mouse"}  # the start of a reference's name
_CELL_PURITY = 0.99


@public_function
def split_species(
    data: Data,
    *,
    min_fraction: float | Literal["auto"] = "auto",
    mod: str | None = None,
    layer: str | None = None,
    input_scale: InputScale = "auto",
) -> "MuData":
    """Split a xenograft matrix, aligned to a combined human and mouse genome, into one modality per species.

    The species of a gene comes from `.var["genome"]`, or else from Cell Ranger's prefix (``GRCh38_``, ``mm10___``),
    which is removed from the names. Features of neither genome, such as antibodies, form the modality `"other"`.

    Parameters
    ----------
    min_fraction
        The fraction of an observation's counts that a species must have for the observation to be in its modality.
        `"auto"` is 0 for spots, which mix both species and are recognised by `.obsm["spatial"]`, and 0.99 for
        dissociated cells, as in Venkat et al. (2025); this removes doublets.

    Returns
    -------
    A new MuData with the modalities `"human"` and `"mouse"`. Each has a copy of the observations' annotations, and:

    `.obs["human_fraction"]`, `.obs["mouse_fraction"]`
        The species' fractions of the counts; NaN for an observation without counts.
    `.obs["species"]`
        "human" or "mouse" where that fraction is at least 0.99, and otherwise "mixed".

    Examples
    --------
    >>> import anndata as ad, cytostate as cs, numpy as np
    >>> cells = ad.AnnData(np.array([[200, 1], [0, 90], [50, 50]]))
    >>> cells.var_names = ["GRCh38_VIM", "mm10___Vim"]
    >>> species = cs.pp.split_species(cells)
    >>> species["mouse"].to_df()
       Vim
    1   90
    """
    from mudata import MuData

    container = Container(data, mod)
    adata = container.adata
    if min_fraction == "auto":
        min_fraction = 0 if SPATIAL in adata.obsm else _CELL_PURITY
    if isinstance(min_fraction, str) or not 0 <= min_fraction <= 1:
        raise InputError(f"min_fraction must be 'auto' or between 0 and 1; got {min_fraction!r}.")
    gene_masks = _find_species_genes(adata.var)
    rows = read_matrix(container, "counts", layer=layer, input_scale=input_scale).rows
    totals = rows.map_concat(
        multiply_block, np.column_stack([gene_masks[name] for name in _GENOMES]).astype(np.float64)
    )
    fractions = totals / np.where(totals.any(axis=1), totals.sum(axis=1), np.nan)[:, None]
    columns: dict[str, object] = {
        f"{name}_fraction": values for name, values in zip(_GENOMES, fractions.T, strict=True)
    }
    columns["species"] = pd.Categorical(np.select(list((fractions >= _CELL_PURITY).T), list(_GENOMES), "mixed"))
    if conflicts := [name for name in columns if container.has_column(name)]:
        raise InputError(f".obs already has the columns {format_items(conflicts)}. Rename them first.")
    obs_masks = dict(zip(_GENOMES, min_fraction <= np.nan_to_num(fractions).T, strict=True))
    is_retained = obs_masks["human"] | obs_masks["mouse"]
    if min_fraction == _CELL_PURITY and is_retained.mean() < 0.5:
        raise InputError(
            f"Only {is_retained.sum():,} of {adata.n_obs:,} observations have {min_fraction:.0%} of their counts from "
            "one species. Pass min_fraction=0 for spots or bulk samples, or a lower one for cells with ambient RNA."
        )
    logger.info("%d observations have no species with min_fraction=%g.", (~is_retained).sum(), min_fraction)
    if gene_masks["other"].any():
        obs_masks["other"] = is_retained
    obs = container.get_obs_table().assign(**columns)
    # Some symbols, such as C3, are the same in both species, and mudata 0.3 announces its next default.
    with ignore_library_warnings(".*var_names are (intersecting|not unique)|From 0.4 .update"):
        return MuData({name: _extract_modality(adata, obs, obs_masks[name], name) for name in obs_masks})


def _find_species_genes(var: pd.DataFrame) -> dict[str, Array]:
    """Return the gene mask of each species, and of the "other" features."""
    sources = [var["genome"].astype(str)] if "genome" in var.columns else []
    for names in [*sources, var.index.str.extract(GENOME_PREFIX)["genome"].fillna("")]:
        masks = {
            species: names.str.match(genome, case=False, na=False).to_numpy(dtype=bool)
            for species, genome in _GENOMES.items()
        }
        if all(mask.any() for mask in masks.values()):
            return masks | {"other": ~(masks["human"] | masks["mouse"])}
    raise InputError(
        f"Neither .var['genome'] nor the gene names ({format_items(var.index, 3)}) show both a human and a mouse "
        "genome, such as GRCh38 and mm10. Set .var['genome'] to 'human' or 'mouse' for each gene."
    )


def _extract_modality(adata: AnnData, obs: pd.DataFrame, obs_mask: Array, name: str) -> AnnData:
    modality = adata[obs_mask, _find_species_genes(adata.var)[name]].to_memory(copy=True)
    modality.obs, modality.var = obs[obs_mask], _remove_genome_prefixes(modality.var)
    if modality.raw is not None:  # scanpy reads it by default
        raw = modality.raw[:, _find_species_genes(modality.raw.var)[name]]
        modality.raw = AnnData(raw.X, var=_remove_genome_prefixes(raw.var))
    return modality


def _remove_genome_prefixes(var: pd.DataFrame) -> pd.DataFrame:
    columns = var.columns.intersection(["gene_ids", "gene_symbols"])
    var = var.assign(**{column: var[column].str.replace(GENOME_PREFIX, "", regex=True) for column in columns})
    return var.set_axis(var.index.str.replace(GENOME_PREFIX, "", regex=True))
