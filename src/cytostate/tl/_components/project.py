"""Projection of new observations onto a stored model."""

from inspect import signature
from typing import Any

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._data.matrix import InputScale
from cytostate._errors import InputError, InputTypeError
from cytostate._messages import format_items
from cytostate._results.components import read_components
from cytostate._results.projection import Query, build_projection_fields, make_projection_writer
from cytostate._results.serialization import serialize_params
from cytostate._results.store import read_result

from .registry import get_component_method


@public_function
def project(
    data: Data,
    reference: Data,
    key: str,
    *,
    min_overlap: float = 0.5,
    mod: str | None = None,
    reference_mod: str | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    input_scale: InputScale = "auto",
    use_rep: str | None = None,
    mask_obs: Mask = None,
    gene_symbols: str | None = None,
    key_added: str | None = None,
    copy: bool = False,
    n_jobs: int | None = None,
    **options: Any,
) -> "Data | None":
    """Project new cells or samples onto a stored model (reference mapping), giving them component weights.

    The model's preprocessing is frozen, so the weights of an observation do not depend on the other observations in
    `data` (except with titan's `method="module_score"`, and for a new batch under titan's `batch_key`). Pass values on
    the scale that the model was fitted on, usually raw counts. Genes are matched by name, in any order.

    Parameters
    ----------
    reference
        The object that holds the model. It may be a subset of the fitted one, or read back from disk.
    min_overlap
        The fraction of the model's genes that `data` must have.
    reference_mod
        The modality of `reference`, if that is a MuData.
    use_rep
        For a model that was fitted on an embedding of your own: the entry of `.obsm` in that same space.
    key_added
        The name under which to store the result. By default, `key`.
    options
        Arguments that only one method takes, as described with that method.

    Returns
    -------
    `None`, or the copy. It sets the fields of a component result, and:

    `.obs["<key>_error"]`
        The reconstruction error of each observation. `.uns[key]["error_kind"]` says what it measures. Module
        scores have none.
    `.uns[key]`
        `projected` is true; `n_genes_matched` of the model's `n_genes` were found.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> reference, query = cells[:500].copy(), cells[500:].copy()
    >>> cs.tl.titan(reference, 6)
    >>> cs.tl.project(query, reference, "titan")
    >>> cs.get.weights(query, "titan").shape
    (200, 6)
    """
    params = serialize_params(locals())
    container, source = Container(data, mod), Container(reference, reference_mod)
    model, entry = read_components(source, key), read_result(source, key)
    if not 0 <= min_overlap <= 1:
        raise InputError(f"min_overlap must be a fraction between 0 and 1; got {min_overlap!r}.")
    method = get_component_method(entry["method"])
    if method.project is None:
        raise InputError(f"A result of {entry['method']} has no model to project. Run that call on the new data.")
    valid_options = list(signature(method.project).parameters)[2:]
    if unknown := sorted(set(options) - set(valid_options)):
        raise InputTypeError(
            f"project has no argument {format_items(unknown)}. "
            f"Its options for {entry['method']} are: {format_items(valid_options)}."
        )
    key_added = key if key_added is None else key_added
    writer = make_projection_writer(container, key_added, entry["method"], "project", copy)
    mask = container.get_obs_mask(mask_obs)
    query = Query(container, key_added, mask, layer, use_raw, use_rep, gene_symbols, min_overlap, n_jobs, input_scale)
    query.reference = source
    projection = method.project(query, model, **options)
    return writer.write(build_projection_fields(query, model, entry, projection, method.inherited_fields), params)
