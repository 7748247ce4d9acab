"""The centred log-ratio transform."""

from cytostate._api import public_function
from cytostate._data.container import Container, Data
from cytostate._data.layers import build_layer
from cytostate._data.matrix import InputScale, read_matrix
from cytostate._errors import InputError
from cytostate._numerics.clr import Flavor, Margin, apply_means, compute_geometric_means, compute_log_ratios
from cytostate._results.keys import get_means_key
from cytostate._results.serialization import serialize_params
from cytostate._results.store import Fields, Writer
from cytostate._validation import check_choice


@public_function
def clr(
    data: Data,
    *,
    per: Margin = "gene",
    flavor: Flavor = "seurat",
    mod: str | None = None,
    layer: str | None = None,
    input_scale: InputScale = "auto",
    key_added: str = "clr",
    copy: bool = False,
    n_jobs: int | None = None,
) -> "Data | None":
    """Transform counts or other linear values to centred log-ratios (CLR).

    Each count is compared with the geometric mean `g` of its gene, or of its cell. The defaults are those of Seurat
    and muon. :func:`cytostate.tl.titan` applies the transform itself and does not need this call. The counts may be
    in memory, backed or a Dask array; they are read from `.X`, or from `.layers["counts"]` if `.X` is normalised.

    Parameters
    ----------
    per
        `"gene"` takes each gene's mean over the cells (Seurat's `margin = 1`, muon's `axis=0`). `"cell"` takes each
        cell's mean over the genes (`margin = 2`, `axis=1`).
    flavor
        `"seurat"` gives ``log(1 + x / g)``, where `g` is the geometric mean of ``1 + x``; zeros stay zeros.
        `"stoeckius"` gives ``log((1 + x) / g)``. `"standard"` gives ``log(x / g)`` with the geometric mean of `x`
        itself, and so allows no zeros. The last two are dense and signed.

    Returns
    -------
    `None`, or the copy. It sets:

    `.layers["clr"]`
        The transformed values, as float32. Lazy if the counts are a Dask array.
    `.var["clr_geometric_mean"]`
        Each `g`. With `per="cell"` this column is in `.obs`.
    `.uns["clr"]`
        `params`, the matrix that was read (`input`) and the same `compute_geometric_means`.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.pp.clr(cells)
    >>> cells.layers["clr"].nnz == cells.X.nnz
    True
    """
    params = serialize_params(locals())
    check_choice("per", per, ("gene", "cell"))
    check_choice("flavor", flavor, ("seurat", "stoeckius", "standard"))
    container, axis_name = Container(data, mod), "var" if per == "gene" else "obs"
    output_fields = [f"layers/{key_added}", f"{axis_name}/{get_means_key(key_added)}"]
    writer = Writer(container, key_added, "clr", copy=copy, output_fields=output_fields)
    matrix = read_matrix(container, "counts", layer=layer, input_scale=input_scale, n_jobs=n_jobs)
    if flavor == "standard" and (has_zeros := matrix.summary.n_positive < len(matrix.genes)).any():
        raise InputError(
            f"{matrix.origin} has zeros, first in {container.adata.obs_names[has_zeros][0]!r}. "
            "Zeros have no logarithm: use flavor='stoeckius' or 'seurat'."
        )
    means = compute_geometric_means(matrix.rows, per, flavor)
    ratios = apply_means(matrix.rows, compute_log_ratios, means, per, flavor)
    values = build_layer(matrix, ratios, dense=flavor != "seurat")
    fields = Fields(uns={"input": matrix.origin, "geometric_means": means.copy()}, layers={key_added: values})
    getattr(fields, axis_name)[get_means_key(key_added)] = means
    return writer.write(fields, params)
