"""Aggregation to one row per sample or patient."""

from collections.abc import Sequence

import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._domain.clinical_values import has_numbers_only, mask_placeholders
from cytostate._domain.samples import Samples


@public_function
def by_sample(
    data: Data,
    keys: str | Sequence[str],
    sample_key: str | None,
    *,
    clinical: pd.DataFrame | None = None,
    mod: str | None = None,
    mask_obs: Mask = None,
    gene_symbols: str | None = None,
) -> pd.DataFrame:
    """Aggregate results and columns to one row per sample or patient.

    Parameters
    ----------
    keys
        Any mix of:

        - a result with components or signatures (`"titan"`), or one of them (`"Topic_2"`, `"titan:Topic_2"`): the
          mean weight. A gmdf program is missing where it is not active;
        - a numeric column of `.obs`, or a gene in `.X`: the mean;
        - a column of labels (`"mpi"`; `"obs:aanet"` for commitment), or one label (`"mpi=proliferative"`): the
          fraction of the cells that are not excluded. A label that whole samples carry is returned as it is;
        - a ccd_cmd result, or one metric (`"ccd_cmd:cfd"`): CFD and IOV, averaged over a sample's cells.
          `"ccd_cmd:coherence"` is the coherence class;
        - a result of `spatial_correlation` or `score_colocalization`, or one pair (`"colocalization:A~B"`): the
          correlation, averaged over a sample's sections by cell count. The suffixes `":l1"` and `":l2"` on a pair of
          `spatial_correlation` give its decay lengths, where they are well fitted.
    sample_key
        The column of `.obs` that names the samples or patients. `None` takes each observation as one, as in bulk data.
    clinical
        A table to join, with the samples' names in its index or in a column named `sample_key`.

    Returns
    -------
    Samples x features, followed by `n_obs` and the clinical columns. Placeholders such as `[Not Available]` become
    missing values, and numbers stored as text become numbers.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.tl.titan(cells, 2)
    >>> list(cs.get.by_sample(cells, ["titan", "NKG7"], "cell_type"))
    ['titan:Topic_1', 'titan:Topic_2', 'NKG7', 'n_obs']
    """
    samples = Samples(Container(data, mod), sample_key, mask_obs, clinical, gene_symbols)
    columns = {feature.name: feature.values.array for feature in samples.get_features(keys)} | {"n_obs": samples.sizes}
    joined = {name: _parse_clinical_column(samples, name).array for name in samples.clinical if name not in columns}
    return pd.DataFrame(columns | joined, index=samples.names)


def _parse_clinical_column(samples: Samples, name: str) -> pd.Series:
    column = samples.clinical[name]
    is_numeric_text = not pd.api.types.is_numeric_dtype(column) and has_numbers_only(column)
    return samples.get_variable(name) if is_numeric_text else mask_placeholders(column)
