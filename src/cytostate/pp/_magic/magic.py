"""Imputation by diffusion over a cell graph (MAGIC)."""

from collections.abc import Iterable
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy import sparse

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._data.gene_names import find_genes
from cytostate._data.matrix import InputScale
from cytostate._data.normalization import Normalization, describe_normalization
from cytostate._errors import InputError
from cytostate._methods.smoothing.diffusion import GENES_FOR_AUTO, select_n_steps, smooth_expression
from cytostate._methods.smoothing.embedding import compute_embedding
from cytostate._methods.smoothing.graph import (
    AffinityKernel,
    add_self_loops,
    build_batch_graph,
    build_cell_graph,
    build_transition_matrix,
)
from cytostate._numerics.blocks import Array, as_dense
from cytostate._numerics.moments import TARGET_SUM, compute_column_moments
from cytostate._numerics.row_blocks import take_columns
from cytostate._numerics.svd import compute_truncated_svd
from cytostate._results.keys import get_fit_id_key, get_weights_key
from cytostate._results.serialization import compute_hash, serialize_params, serialize_value
from cytostate._results.store import Fields, Writer, expand_to_all_obs
from cytostate._validation import MAX_COMPONENTS, as_names, check_count, check_memory

from .inputs import MagicInput, get_gene_indices, read_expression, read_graph
from .model import build_stored_model

_MAX_STEPS = 1000
_PCA_ROUNDS = 2  # more rounds refine only components of noise, and predict held-out molecules no better


@public_function
def magic(
    data: Data,
    *,
    t: int | Literal["auto"] = 3,
    n_neighbors: int = 5,
    decay: float | None = 1,
    max_neighbors: int | None = None,
    n_pcs: int = 100,
    use_rep: str | None = None,
    neighbors_key: str | None = None,
    batch_key: str | None = None,
    beta: float = 1,
    theta: float = 0.5,
    expression: bool = True,
    genes: str | Iterable[str] | None = None,
    gene_symbols: str | None = None,
    mod: str | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    input_scale: InputScale = "auto",
    mask_obs: Mask = None,
    mask_var: Mask = None,
    key_added: str = "magic",
    copy: bool = False,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
) -> "Data | None":
    """Impute and denoise expression by diffusion over a nearest-neighbour graph (MAGIC; van Dijk et al. 2018).

    Counts and linear values (TPM, FPKM, CPM) are first scaled to 10,000 a cell and square-rooted. Other values, such as
    logs, are not transformed. The matrix may be dense or sparse, in memory, backed or a Dask array. Past 50,000 cells
    the neighbours are approximate.

    Parameters
    ----------
    t
        The number of diffusion steps. `"auto"` stops when a step changes the data negligibly, or at 20.
    n_neighbors
        The distance to this neighbour is a cell's bandwidth.
    decay
        Affinity is ``exp(-(distance / bandwidth) ** decay)``. `None` gives the `n_neighbors` nearest equal weight.
    max_neighbors
        The maximum number of neighbours of a cell in each batch. By default three times `n_neighbors`.
    n_pcs
        The number of principal components on which the graph is built, and of those that are stored.
    use_rep
        Build the graph on this embedding in `.obsm`, instead of the principal components.
    neighbors_key
        Use a precomputed graph: `"neighbors"` or another key of `sc.pp.neighbors`, or connectivities in `.obsp`.
    batch_key
        Connect every cell to its nearest cells in each batch of this column (the MNN kernel). This also removes
        biological differences that are confounded with batch.
    beta
        With batches: the maximum weight of a cell's edges to another batch, relative to those within its batch.
    theta
        With batches: how mutual an edge must be, from 0.5 (the two directions are averaged) to 1 (their minimum).
    expression
        Store the smoothed matrix, which is dense. `False` stores only its principal components.
    genes
        Store smoothed values for these genes alone, as a table in `.obsm` instead of the layer.
    mask_var
        The genes of the graph and the principal components: a boolean array, or the name of a boolean column of
        `.var`. The other genes are smoothed too.

    Returns
    -------
    `None`, or with `copy=True` the changed copy. Under the default `key_added`:

    `.obsm["X_magic"]`
        Principal components of the smoothed data; NaN for cells outside `mask_obs`.
    `.varm["magic"]`
        Their loadings.
    `.layers["magic"]`
        With `expression`, the smoothed values of all genes, as float32.
    `.obsm["magic"]`
        With `genes`, a table of their smoothed values. There is then no layer.
    `.obs["magic_fit_id"]`
        The identifier of this fit.
    `.uns["magic"]`
        `t`, the steps taken; with `t="auto"` the curve `selection`; and the `model` that projects new cells.

    Examples
    --------
    >>> import cytostate as cs
    >>> adata = cs.datasets.pbmc()
    >>> cs.pp.magic(adata)
    >>> adata.layers["magic"].shape, adata.obsm["X_magic"].shape
    ((700, 765), (700, 100))
    """
    genes = genes if genes is None or isinstance(genes, str) else list(genes)
    params = serialize_params(locals())
    kernel = _build_kernel(n_neighbors, max_neighbors, decay)
    _check_options(t, n_pcs, beta, theta)
    if neighbors_key is not None and (use_rep is not None or batch_key is not None):
        raise InputError("neighbors_key names a precomputed graph, so use_rep and batch_key do not apply. Omit them.")
    if genes is not None and not expression:
        raise InputError("genes requests smoothed values, but expression=False stores none. Omit one of them.")
    container = Container(data, mod)
    output_fields = [f"obsm/{get_weights_key(key_added)}", f"varm/{key_added}"]
    output_fields += [f"{'layers' if genes is None else 'obsm'}/{key_added}"] if expression else []
    writer = Writer(container, key_added, "magic", copy=copy, output_fields=output_fields)
    mask = container.get_obs_mask(mask_obs)
    n_cells = int(mask.sum())
    if n_cells < 3:
        raise InputError(f"Smoothing needs at least 3 cells, but there are {n_cells}. Pass more cells.")
    if neighbors_key is None:
        check_count("n_neighbors", n_neighbors, maximum=n_cells - 1, reason=f"there are only {n_cells} cells")
    graph = None if neighbors_key is None else add_self_loops(read_graph(container, neighbors_key, mask))
    points = None if use_rep is None else container.get_embedding(use_rep, mask)
    batches = container.get_groups(batch_key, mask).get_member_indices()
    names, symbols = (container.get_gene_names(column, use_raw=use_raw) for column in (None, gene_symbols))
    # .raw may have genes that .var lacks.
    var_indices = find_genes(names, container.adata.var_names)
    columns = np.flatnonzero(expression & (var_indices >= 0))
    if genes is not None:
        identifiers = container.get_gene_identifiers(gene_symbols, use_raw=use_raw)
        columns = get_gene_indices(as_names(genes), symbols, identifiers)
    if expression and len(columns) == 0:
        raise InputError("None of these genes of .raw is in .var, so no layer can hold them. Use .raw.to_adata().")
    _check_size(container, n_cells, len(columns), n_pcs, t, kernel.max_neighbors * len(batches))

    inputs = read_expression(
        container,
        mask_var,
        columns,
        layer=layer,
        use_raw=use_raw,
        input_scale=input_scale,
        mask_obs=mask,
        n_jobs=n_jobs,
    )
    rows, threads, generator = inputs.modelled, inputs.matrix.threads, np.random.default_rng(rng)
    moments = compute_column_moments(rows)
    if not moments.variance.sum() > 1e-12 * (moments.mean**2).sum():
        raise InputError(
            f"All cells are the same in {inputs.matrix.origin} (counts are compared after library-size normalization), "
            "so there is nothing to smooth. Pass more genes or other cells."
        )
    initial_scores = None
    if graph is None:
        if points is None:
            points = initial_scores = compute_truncated_svd(rows, n_pcs, generator, n_rounds=_PCA_ROUNDS).scores
        if len(batches) > 1:
            graph = build_batch_graph(points, batches, kernel, threads, beta=beta, theta=theta)
        else:
            graph = build_cell_graph(points, kernel, threads)
    transition = build_transition_matrix(graph)
    steps = _select_steps(inputs, transition, generator) if t == "auto" else {"t": t}
    is_kernel_graph = initial_scores is not None and len(batches) == 1
    scores, embedding = compute_embedding(
        rows, transition, steps["t"], n_pcs, initial_scores, generator, threads, is_kernel_graph=is_kernel_graph
    )

    if inputs.matrix.is_linear:
        normalization, fractions = Normalization("counts"), moments.squares / (n_cells * TARGET_SUM)
    else:
        normalization = describe_normalization(inputs.matrix, inputs.var_mask[inputs.matrix.var_mask])
        fractions = np.zeros(0)
    model = serialize_value(build_stored_model(names[inputs.var_mask], normalization, fractions, kernel, embedding))
    fields = _build_embedding_fields(
        container, key_added, expand_to_all_obs(scores, mask), model, var_indices[inputs.var_mask]
    )
    fields.uns |= {"input": inputs.matrix.origin, **steps}
    if expression:
        values = smooth_expression(inputs.returned, mask, transition, steps["t"], threads)
        if genes is None:
            fields.layers[key_added] = _as_layer(values, var_indices[columns], container.adata.n_vars)
        else:
            # In a sparse layer the other genes would read as zeros, and a dense one would save no memory.
            fields.obsm[key_added] = pd.DataFrame(values, container.adata.obs_names, symbols[columns], copy=False)
    return writer.write(fields, params)


def _build_kernel(n_neighbors: int, max_neighbors: int | None, decay: float | None) -> AffinityKernel:
    n_neighbors = check_count("n_neighbors", n_neighbors)
    max_degree = (
        3 * n_neighbors if max_neighbors is None else check_count("max_neighbors", max_neighbors, minimum=n_neighbors)
    )
    if decay is not None and not (isinstance(decay, Real) and 0 < decay < np.inf):
        raise InputError(f"decay must be a positive number, or None for equal weights; got {decay!r}.")
    return AffinityKernel(n_neighbors, max_degree, None if decay is None else float(decay))


def _check_options(t: int | str, n_pcs: int, beta: float, theta: float) -> None:
    if isinstance(t, str) and t != "auto":
        raise InputError(f"t must be a number of steps or 'auto'; got {t!r}.")
    if t != "auto":
        check_count("t", t, maximum=_MAX_STEPS)
    check_count("n_pcs", n_pcs, maximum=MAX_COMPONENTS)
    for name, value in {"beta": beta, "theta": theta}.items():
        if not (isinstance(value, Real) and 0 <= value <= 1):
            raise InputError(f"{name} must be between 0 and 1; got {value!r}.")


def _check_size(container: Container, n_cells: int, n_returned: int, n_pcs: int, t: int | str, n_edges: int) -> None:
    n_obs, n_vars = container.adata.shape
    check_memory(
        4 * n_obs * n_returned,
        f"The smoothed matrix of {n_obs:,} cells x {n_returned:,} genes",
        "Pass genes=[...] for a few genes, or expression=False for the principal components alone.",
    )
    width = 6 * min(n_pcs, n_vars) + (3 * min(GENES_FOR_AUTO, n_vars) if t == "auto" else 0)
    check_memory(
        n_cells * (4 * width + 64 * min(n_edges, n_cells)),
        f"Smoothing {n_cells:,} cells",
        "Lower n_pcs or max_neighbors, give t as a number, or use fewer batches or cells.",
    )


def _select_steps(inputs: MagicInput, transition: sparse.csr_array, rng: np.random.Generator) -> dict[str, Any]:
    sampled = rng.permutation(inputs.modelled.shape[1]) < GENES_FOR_AUTO
    t, curve = select_n_steps(
        transition, take_columns(inputs.modelled, sampled).map_concat(as_dense), inputs.matrix.threads
    )
    steps = np.arange(1, t + 1)
    return {"t": t, "selection": pd.DataFrame({"t": steps, "disparity": curve, "chosen": steps == t})}


def _build_embedding_fields(
    container: Container, key: str, scores: Array, model: dict[str, Any], var_indices: Array
) -> Fields:
    loadings = np.zeros((container.adata.n_vars, scores.shape[1]), dtype=np.float32)
    loadings[var_indices[var_indices >= 0]] = model["loadings"][var_indices >= 0]
    fit_id = compute_hash({name: model[name] for name in ("mean", "variance")})
    return Fields(
        uns={"model": model, "fit_id": fit_id},
        obs={get_fit_id_key(key): pd.Categorical.from_codes(np.zeros(len(scores), dtype=np.int8), [fit_id])},
        obsm={get_weights_key(key): scores},
        varm={key: loadings},
    )


def _as_layer(values: Array, var_indices: Array, n_vars: int) -> Array:
    """Expand `values` to all genes of `.var`, with NaN for a gene that `.raw` lacks."""
    if np.array_equal(var_indices, np.arange(n_vars)):
        return values
    layer = np.full((len(values), n_vars), np.nan, dtype=np.float32)
    layer[:, var_indices] = values
    return layer
