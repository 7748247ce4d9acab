"""The PBMC dataset that ships with scanpy."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from cytostate._api import public_function
from cytostate._messages import ignore_library_warnings


@public_function
def pbmc() -> AnnData:
    """Load scRNA-seq UMI counts of 700 blood cells and 765 genes, without a download.

    These are the cells of scanpy's `pbmc68k_reduced` (10x Genomics; Zheng et al. 2017).

    Returns
    -------
    Sparse UMI counts in `.X`, the cell type in `.obs["cell_type"]`, and scanpy's UMAP in `.obsm["X_umap"]`.

    Examples
    --------
    >>> import cytostate as cs
    >>> cs.datasets.pbmc().shape
    (700, 765)
    """
    import scanpy

    with ignore_library_warnings():  # scanpy's file uses a deprecated anndata format
        source = scanpy.datasets.pbmc68k_reduced()
    if "counts" in source.layers:  # from scanpy 1.13
        counts = source.layers["counts"].toarray()
    else:
        library_sizes = source.obs["n_counts"].to_numpy(dtype=np.float64)
        counts = np.round(np.expm1(source.raw.X.toarray()) * library_sizes[:, None] / 1e4)
    return AnnData(
        sparse.csr_matrix(counts, dtype=np.float32),
        obs=pd.DataFrame({"cell_type": source.obs["bulk_labels"]}).rename_axis(None),
        var=pd.DataFrame(index=source.var_names.rename(None)),
        obsm={"X_umap": source.obsm["X_umap" if "X_umap" in source.obsm else "umap"]},
    )
