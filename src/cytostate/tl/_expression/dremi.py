"""Dependence between genes, columns of `.obs` and components, by kNN-DREMI."""

from collections.abc import Iterable
from itertools import product

import numpy as np
import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._errors import InputError
from cytostate._messages import format_items, track_progress, warn_user
from cytostate._methods.expression.dremi import Mesh, compute_dremi, compute_drevi, compute_permuted_dremi
from cytostate._numerics.blocks import Array
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._numerics.statistics import compute_fdr, compute_permutation_pvalue
from cytostate._results.features import get_feature_parents, locate_feature, read_feature
from cytostate._results.serialization import serialize_params
from cytostate._results.store import Fields, Writer, list_result_keys
from cytostate._validation import as_names, check_count

_MAX_MESH_SIDE = 1000


@public_function
def dremi(
    data: Data,
    x: str | Iterable[str],
    y: str | Iterable[str],
    *,
    n_permutations: int = 199,
    n_neighbors: int = 10,
    n_bins: int = 20,
    n_mesh: int = 3,
    mod: str | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    mask_obs: Mask = None,
    gene_symbols: str | None = None,
    key_added: str = "dremi",
    copy: bool = False,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
) -> "Data | None":
    """Measure the nonlinear dependence of `y` on `x` as mutual information (kNN-DREMI; van Dijk et al. 2018).

    Every range of `x` counts equally, however few cells it holds. Genes are read as they are stored, and should be
    smoothed: pass ``layer="magic"``, also if `pp.magic` was given `genes`. Independent variables do not score 0, so
    read `dremi` beside `null_mean`.

    Parameters
    ----------
    x
        A gene, a numeric column of `.obs` or a component's name; or several. A prefix resolves an ambiguous name:
        `"var:CD4"`, `"obs:age"`, `"titan:Topic_1"`.
    y
        The same. Each is paired with every `x`, on the observations that have both.
    n_permutations
        The number of permutations of `y` for the null distribution. 0 skips the test.
    n_neighbors
        Density is estimated from the distance to this nearest observation.
    n_bins
        The bins along each axis.
    n_mesh
        The points along each axis of a bin at which density is estimated.

    Returns
    -------
    `None`, or the copy. It sets in `.uns["dremi"]`:

    `table`
        A row per pair: `x`, `y`, `n_obs` and `dremi` in bits; with permutations `null_mean`, `null_sd`, `pvalue`
        and `fdr`.
    `drevi`
        For each row of the table, the density of `y` given `x`, as y bins x x bins. Each column sums to 1.
    `extent`
        For each row, the minimum and maximum of `x`, then of `y`: the `extent` of `imshow` with ``origin="lower"``.

    Examples
    --------
    >>> import cytostate as cs
    >>> adata = cs.datasets.pbmc()
    >>> cs.pp.magic(adata)
    >>> cs.tl.dremi(adata, "CD79A", ["CD79B", "MS4A1"], layer="magic", n_permutations=19)
    >>> adata.uns["dremi"]["table"]["pvalue"].tolist()
    [0.05, 0.05]
    """
    x, y = as_names(x), as_names(y)
    params = serialize_params(locals())
    if not (x and y):
        raise InputError("x and y must each name at least one gene, column or component.")
    if use_raw and layer is not None:
        raise InputError("Pass either layer or use_raw=True, not both.")
    check_count("n_permutations", n_permutations, minimum=0)
    n_bins = check_count("n_bins", n_bins, minimum=2, maximum=_MAX_MESH_SIDE)
    n_mesh = check_count("n_mesh", n_mesh, maximum=_MAX_MESH_SIDE // n_bins)
    mesh = Mesh(check_count("n_neighbors", n_neighbors), n_bins, n_mesh)
    container, threads = Container(data, mod), ThreadExecutor(n_jobs)
    names = list(dict.fromkeys([*x, *y]))
    parents = get_feature_parents(container, *names, use_raw=use_raw, gene_symbols=gene_symbols)
    parents += [key for key in list_result_keys(container.adata) if key == layer]
    writer = Writer(container, key_added, "dremi", copy=copy, parents=parents)
    mask = container.get_obs_mask(mask_obs)
    values = {name: _read_values(container, name, layer, use_raw, gene_symbols, mask) for name in names}

    pairs = list(product(dict.fromkeys(x), dict.fromkeys(y)))
    records, densities, extents, all_constant_names = [], [], [], set()
    for pair, generator in zip(
        track_progress(pairs, "DREMI"), np.random.default_rng(rng).spawn(len(pairs)), strict=True
    ):
        x_values, y_values = _select_complete_cases(pair, values, mesh.k)
        constant_names = [
            name for name, feature in zip(pair, (x_values, y_values), strict=True) if np.ptp(feature) == 0
        ]
        all_constant_names.update(constant_names)
        densities.append(
            np.full((n_bins, n_bins), 1 / n_bins) if constant_names else compute_drevi(x_values, y_values, mesh)
        )
        extents.append([x_values.min(), x_values.max(), y_values.min(), y_values.max()])
        bits = 0.0 if constant_names else compute_dremi(densities[-1])
        record = {"x": pair[0], "y": pair[1], "n_obs": len(x_values), "dremi": bits}
        if n_permutations:
            tasks = [(x_values, y_values, mesh, child) for child in generator.spawn(n_permutations)]
            null = np.zeros(1) if constant_names else np.array(list(threads.run(compute_permuted_dremi, tasks)))
            record |= {
                "null_mean": null.mean(),
                "null_sd": null.std(),
                "pvalue": compute_permutation_pvalue(bits, null),
            }
        records.append(record)
    if all_constant_names:
        warn_user(f"Constant in the selected observations, so DREMI is 0: {format_items(sorted(all_constant_names))}.")
    table = pd.DataFrame(records)
    if n_permutations:
        table["fdr"] = compute_fdr(table["pvalue"].to_numpy())
    attribute = "layers" if _get_smoothed_table(container, layer) is None else "obsm"
    source = ".raw.X" if use_raw else ".X" if layer is None else f".{attribute}[{layer!r}]"
    stored = {"table": table, "drevi": np.stack(densities), "extent": np.array(extents), "input": source}
    return writer.write(Fields(uns=stored), params)


def _get_smoothed_table(container: Container, layer: str | None) -> pd.DataFrame | None:
    """Return the table that ``pp.magic(genes=...)`` stores in `.obsm` instead of `layer`, if there is one."""
    adata = container.adata
    return adata.obsm.get(layer) if layer in list_result_keys(adata, "magic") and layer not in adata.layers else None


def _read_values(
    container: Container, name: str, layer: str | None, use_raw: bool, gene_symbols: str | None, mask: Array
) -> Array:
    location, gene = locate_feature(container, name, use_raw=use_raw, gene_symbols=gene_symbols)
    if location == "var" and (smoothed := _get_smoothed_table(container, layer)) is not None:
        if gene not in smoothed.columns:
            hint = "Add it to the genes of cs.pp.magic, and give both calls the same gene_symbols."
            raise InputError(f"{gene!r} was not smoothed into .obsm[{layer!r}]. {hint}")
        return smoothed[gene].to_numpy(dtype=np.float64)[mask]
    values = read_feature(container, name, layer=layer, use_raw=use_raw, gene_symbols=gene_symbols)[mask]
    if np.isinf(values).any():
        first_name = container.adata.obs_names[mask][np.isinf(values)][0]
        raise InputError(
            f"{name!r} has infinite values, first in {first_name!r}. Replace them, or exclude them with mask_obs."
        )
    return values


def _select_complete_cases(pair: tuple[str, str], values: dict[str, Array], k: int) -> tuple[Array, Array]:
    """Return the two features of `pair` for the observations in which neither is missing."""
    x_values, y_values = (values[name] for name in pair)
    is_complete = ~(np.isnan(x_values) | np.isnan(y_values))
    reason = f"only {is_complete.sum():,} observations have both {pair[0]!r} and {pair[1]!r}"
    check_count("n_neighbors", k, maximum=int(is_complete.sum()) - 1, reason=reason)
    return x_values[is_complete], y_values[is_complete]
