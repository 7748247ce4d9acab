"""Spatial colocalization of the components or labels of two results."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._methods.spatial.colocalization import Correlations, Correlogram, correlate_in_space
from cytostate._numerics.blocks import Array
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._results.serialization import serialize_params
from cytostate._results.store import Fields, Writer

from .paired_input import DEFAULT_NEIGHBORS, build_effect_tables, pair_observations
from .spatial_input import read_mark_variable


@public_function
def score_colocalization(
    data: Data,
    key: str,
    other_key: str,
    *,
    n_neighbors: int | None = None,
    sample_key: str | None = None,
    spatial_key: str = "spatial",
    mod: str | None = None,
    other_mod: str | None = None,
    mask_obs: Mask = None,
    key_added: str = "colocalization",
    copy: bool = False,
    n_jobs: int | None = None,
) -> "Data | None":
    """Test the spatial colocalization of the components or labels of one result with those of another.

    The effect is the Pearson correlation within a sample, averaged over samples. Its test allows for the spatial
    autocorrelation of both variables, so two unrelated patchy patterns are not significant, and for the variation
    between samples. With one sample, a p-value does not generalise to other samples.

    Parameters
    ----------
    key
        The source: a component result, a column of `.obs` with labels or floats, or a gene. ``"obs:<key>"`` takes a
        result's labels instead of its weights.
    other_key
        The target, in the same forms.
    n_neighbors
        With 0, source and target are compared in the same spot or cell. Otherwise the target is averaged over this
        many nearest other observations. The default is 0, or 10 if the two sides are mostly different observations or
        are the same variable.
    other_mod
        The modality that holds `other_key`. By default `mod`.
    mask_obs
        The source observations to use: a boolean array, or the name of a boolean column of `.obs`.

    Returns
    -------
    `None`, or a changed copy. It sets in the modality `mod`:

    `.uns[key_added]["table"]`
        A row per `source` and `target`, by descending `effect`, with the two-sided `pvalue`, `fdr` and `n_samples`.
    `.uns[key_added]["samples"]`
        A row per `sample`, `source` and `target`: `effect`, `pvalue` and the effective sample size `n_effective`.
        A sample needs 20 observations, and both variables must vary in it.
    `.uns[key_added]["n_neighbors"]`
        The value that was used.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.tissue(3000)
    >>> cs.tl.score_colocalization(cells, "true_lineage", "true_lineage")
    >>> top = cells.uns["colocalization"]["table"].iloc[0]
    >>> bool(top["source"] == top["target"] and top["fdr"] < 0.05)
    True
    """
    params = serialize_params(locals())
    container, executor = Container(data, mod), ThreadExecutor(n_jobs)
    other = container if other_mod in (None, container.mod) else Container(data, other_mod)
    source = read_mark_variable(container, key, container.get_obs_mask(mask_obs), allow_numeric=True)
    target = read_mark_variable(other, other_key, other.get_obs_mask(None), allow_numeric=True)
    target_parents = target.parents if other is container else []
    parents = list(dict.fromkeys(source.parents + target_parents))
    writer = Writer(container, key_added, "score_colocalization", copy=copy, parents=parents)
    is_same_variable = other is container and key == other_key
    if n_neighbors is None and is_same_variable:
        n_neighbors = DEFAULT_NEIGHBORS
    masks = source.mask, target.mask
    pairing = pair_observations((container, other), masks, n_neighbors, sample_key, spatial_key, executor)
    source_values, target_values = source.to_array(), target.to_array()

    def correlate_sample(rows: Array) -> Correlations:
        correlogram = Correlogram(pairing.coordinates.points[rows])
        result = correlate_in_space(correlogram, source_values[rows], pairing.averaging[rows] @ target_values)
        # Pairs of mutual neighbours are counted twice.
        return replace(result, n_effective=result.n_effective / 2) if is_same_variable else result

    samples = dict(pairing.iter_samples())
    labels = pd.DataFrame(
        {"source": np.repeat(source.names, len(target.names)), "target": np.tile(target.names, len(source.names))}
    )
    tables = build_effect_tables(labels, list(samples), executor.map(correlate_sample, samples.values()), "two-sided")
    named_by = {
        side: name for side, names in [("source", source.parents), ("target", target_parents)] for name in names
    }
    entry: dict[str, Any] = {
        "input": pairing.coordinates.origin,
        "n_neighbors": pairing.n_neighbors,
        "named_by": named_by,
    }
    if other is not container:
        entry |= {"other_mod": other.mod, "other_parents": target.parents}
    return writer.write(Fields(uns=tables | entry), params)
