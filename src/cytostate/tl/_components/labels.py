"""Component weights as columns of `.obs`."""

import numpy as np

from cytostate._api import public_function
from cytostate._data.container import Container, Data
from cytostate._errors import InputError
from cytostate._results.components import read_components
from cytostate._results.features import read_scores
from cytostate._results.keys import get_weight_column_key
from cytostate._results.serialization import serialize_params
from cytostate._results.store import Fields, Writer, read_result


@public_function
def assign(
    data: Data,
    key: str,
    *,
    threshold: float | None = None,
    mod: str | None = None,
    key_added: str | None = None,
    copy: bool = False,
) -> "Data | None":
    """Label each observation with its dominant component (hard assignment).

    Parameters
    ----------
    threshold
        An observation whose largest weight is not above this is `"uncommitted"`. The default is 0.5 for affinities
        and proportions, and 0 for other weights. A baseline program is never assigned.
    key_added
        The column to write. By default, `key`.

    Returns
    -------
    `None`, or the copy. It sets the categorical `.obs[key]`: a component's name, `"uncommitted"`, or `"excluded"`
    for observations that the fit left out.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.tl.titan(cells, 3)
    >>> cs.tl.assign(cells, "titan")
    >>> list(cells.obs["titan"].cat.categories)
    ['Topic_1', 'Topic_2', 'Topic_3', 'uncommitted']
    """
    params = serialize_params(locals())
    container = Container(data, mod)
    labels = read_components(container, key).assign_labels(threshold)
    if key_added not in (None, key):
        writer = Writer(container, str(key_added), "assign", copy=copy, parents=key)
        return writer.write(Fields(obs={writer.key: labels}), params)
    entry = read_result(container, key)
    writer = Writer(container, key, entry["method"], copy=copy, function=entry["function"])
    return writer.amend(Fields(obs={key: labels}, uns={"assign_threshold": threshold}))


@public_function
def to_obs(
    data: Data, key: str, *, mod: str | None = None, key_added: str | None = None, copy: bool = False
) -> "Data | None":
    """Copy each component's weights into a column of `.obs`, for ``color=`` in scanpy and squidpy.

    Parameters
    ----------
    key
        The name of a component result, or of signature scores.

    Returns
    -------
    `None`, or the copy. It sets `.obs["<key>_<component>"]` (float32), and lists these in
    `.uns["<key>_to_obs"]["columns"]`. As SpatialData requires, `+` in a name becomes `pos`, and spaces and
    punctuation other than `.` and `-` become `_`.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.tl.titan(cells, 2)
    >>> cs.tl.to_obs(cells, "titan")
    >>> cells.uns["titan_to_obs"]["columns"].tolist()
    ['titan_Topic_1', 'titan_Topic_2']
    """
    params = serialize_params(locals())
    container = Container(data, mod)
    scores = read_scores(container, key)
    columns = {get_weight_column_key(key, name): scores[name].to_numpy(dtype=np.float32, copy=True) for name in scores}
    if len({name.lower() for name in columns}) < scores.shape[1]:
        raise InputError(f"Two names in {key!r} differ only in case or punctuation. Change one with cs.tl.rename.")
    writer = Writer(container, key_added or f"{key}_to_obs", "to_obs", copy=copy, parents=key)
    return writer.write(Fields(obs=columns, uns={"columns": list(columns)}), params)
