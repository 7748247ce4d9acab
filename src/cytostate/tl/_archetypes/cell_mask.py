"""The cells that tools on an archetype result use."""

from cytostate._data.container import Container
from cytostate._messages import format_items, warn_user
from cytostate._numerics.blocks import Array
from cytostate._results.components import Components


def exclude_empty_cells(container: Container, mask: Array, has_counts: Array) -> Array:
    """Return `mask` restricted by `has_counts`, which has an entry per masked cell, and warn if any is excluded."""
    if not has_counts.all():
        names = format_items(container.adata.obs_names[mask][~has_counts], 4)
        warn_user(
            f"{(~has_counts).sum():,} cells have no counts, so they are 'excluded', with NaN affinities: {names}."
        )
    restricted = mask.copy()
    restricted[mask] = has_counts
    return restricted


def get_fitted_cell_mask(container: Container, key: str, result: Components) -> Array:
    """Return a mask of the cells that have affinities and are not outliers."""
    column = f"{key}_outlier"
    return (
        result.mask & (container.get_numeric_column(column) != 1)
        if column in container.adata.obs.columns
        else result.mask
    )
