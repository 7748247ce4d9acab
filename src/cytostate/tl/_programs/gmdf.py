"""Gene programs that cohorts share, and programs that belong to one context."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Groups, Mask
from cytostate._data.matrix import InputScale, Matrix, read_matrix
from cytostate._data.normalization import describe_normalization
from cytostate._errors import InputError, ValueScaleError
from cytostate._messages import format_items
from cytostate._methods.programs.consensus import PAPER_MIN_MEMBERS
from cytostate._methods.programs.design import PARTIAL
from cytostate._methods.programs.fit import GmdfFit, fit_programs
from cytostate._methods.programs.hvg import select_hvg_by_dispersion, select_hvg_by_liger
from cytostate._methods.programs.presence import MIN_CELLS
from cytostate._methods.programs.sampling import get_default_cells_per_dataset
from cytostate._methods.programs.scaling import compute_fraction_moments, compute_gene_factors, pool_moments
from cytostate._numerics.blocks import Array
from cytostate._numerics.moments import Moments, compute_column_moments
from cytostate._numerics.row_blocks import RowBlocks
from cytostate._results.components import Components, build_component_fields, list_component_fields
from cytostate._results.serialization import deserialize_param, serialize_params
from cytostate._results.store import Writer
from cytostate._validation import MAX_COMPONENTS, as_names, check_choice, check_count

from .contexts import build_design, convert_to_strings

_MIN_GENES = 10
_MIN_SQUARED_CV = 1e-10  # above the rounding error of float32
_DEFAULT_SHARED = 5


@public_function
def gmdf(
    data: Data,
    context_keys: str | Sequence[str],
    *,
    n_shared: int | None = None,
    n_specific: int | Mapping[str, int] = 5,
    penalty: float | Mapping[str, float] = 1.0,
    dataset_key: str | None = None,
    sample_key: str | None = None,
    n_runs: int = 25,
    consensus: Literal["validated", "paper"] = "validated",
    cells_per_dataset: int | None = None,
    n_top_genes: int | None = 2000,
    gene_selection: Literal["dispersion", "liger_union", "liger_intersection"] = "dispersion",
    liger_threshold: float = 0.2,
    log_input: bool = False,
    mod: str | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    input_scale: InputScale = "auto",
    mask_obs: Mask = None,
    mask_var: Mask = None,
    key_added: str = "gmdf",
    copy: bool = False,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
) -> "Data | None":
    """Find shared and context-specific gene programs by consensus non-negative matrix factorization (NMF).

    This is the generalizable matrix decomposition framework (GMDF) of Tooley et al. (2024). Many subsamples are
    factorised, and the programs that recur are kept. A test in held-out cells then decides where each is present, so
    there may be fewer or more programs than requested.

    It reads counts (`.X`, else ``layers["counts"]``), linear values such as TPM, or their logarithms; in memory, backed
    or as a Dask array.

    Parameters
    ----------
    context_keys
        One or several columns of `.obs`, nested or crossed. Each of their values is a context.
    n_shared
        The number of shared factors in a run, besides one for the baseline. By default 5, and if the residuals
        are still correlated, further runs with up to 25 add the programs that the first runs missed.
    n_specific
        The number of programs of each context in a run: one number, or a dict whose keys are columns or
        `"<column>=<value>"`.
    penalty
        How strongly context programs are shrunk in favour of shared ones, given like `n_specific`.
    dataset_key
        A column that divides the cells further. Datasets are the units of scaling and of the presence test: the
        observed combinations of this column and `context_keys`.
    sample_key
        A column, such as the patient, over which each dataset's subsample is spread evenly.
    n_runs
        The number of subsamples to factorise.
    consensus
        `"paper"` is the published solver and consensus: complete-linkage clusters of at least 3 programs, in the
        shared factors and in each context. There is then no baseline, automatic rank or filtering by presence; usages
        are 0 outside a program's context, and genes are ranked by their consensus loading.
    cells_per_dataset
        The most cells that a run takes from a dataset; it never takes more than 80%. By default 1,500, and fewer if
        there are more than 33 datasets.
    n_top_genes
        The number of genes that `"dispersion"` selects. `None` takes all that are detected.
    gene_selection
        `"dispersion"` takes highly variable genes by normalised dispersion, within or between datasets. The others are
        the paper's rule: the genes that pass LIGER's Poisson test in any dataset, or in all.
    liger_threshold
        By how many powers of ten a gene's variance must exceed Poisson variance under LIGER's test.
    log_input
        Factorize log values, such as log2(TPM/10 + 1), as the paper did, instead of inverting them.
    mask_var
        The genes to use, for a cell's total as well as for the programs: a boolean array, or the name of a boolean
        column of `.var`.

    Returns
    -------
    `None`, or a changed copy if `copy`. These fields are written:

    `.obsm["X_gmdf"]`
        The usage of each unit-length program in each cell, whatever the program's scope.
    `.varm["gmdf"]`, `.varm["gmdf_score"]`
        Loadings, refitted on all genes; and the same less their part along the mean cell, which ranks the genes.
    `.uns["gmdf"]["programs"]`
        A row per program: `component`; `scope`, which is `"shared"`, `"<column>=<value>"` or `"partial"`;
        `context_key` and `context_value`; `baseline`; `support`, the fraction of runs that found it; `n_datasets` in
        its scope; and `usage_cv`, the coefficient of variation of its usage there.
    `.uns["gmdf"]["presence"]`
        A row per program and dataset: `component`, `dataset`, the mean `correlation` of the top genes, their `level`
        relative to the highest dataset's, `present`, and `decided`, which is False if the test is inconclusive.
    `.uns["gmdf"]`, `.obs["gmdf_fit_id"]`
        Also `context_keys`, `runs` (each one's `n_factors` for shared programs, `objective` and `n_iterations`),
        `n_unconfirmed` (recurring programs that are present nowhere), and the `model` for :func:`project`.

    Examples
    --------
    >>> import cytostate as cs
    >>> adata = cs.datasets.cohorts((200, 200), n_shared=2)
    >>> cs.tl.gmdf(adata, "cohort", n_shared=2, n_specific=2, n_runs=8)
    >>> adata.uns["gmdf"]["programs"][["component", "scope"]]
       component            scope
    0  Program_1           shared
    1  Program_2           shared
    2  Program_3  cohort=cohort_1
    3  Program_4  cohort=cohort_2
    4   Baseline           shared
    """
    params = serialize_params(locals())
    container = Container(data, mod)
    writer = Writer(container, key_added, "gmdf", copy=copy, output_fields=list_component_fields(key_added))
    check_choice("consensus", consensus, ("validated", "paper"))
    is_paper = consensus == "paper"
    n_factors = _DEFAULT_SHARED if n_shared is None else check_count("n_shared", n_shared, maximum=MAX_COMPONENTS)
    n_factors += not is_paper  # for the baseline
    check_count("n_runs", n_runs, minimum=PAPER_MIN_MEMBERS if is_paper else 1)
    check_choice("gene_selection", gene_selection, ("dispersion", "liger_union", "liger_intersection"))
    if n_top_genes is not None:
        check_count("n_top_genes", n_top_genes, minimum=_MIN_GENES)
    keys, mask = list(dict.fromkeys(as_names(context_keys))), container.get_obs_mask(mask_obs)
    datasets, samples = _get_datasets(container, keys, dataset_key, mask), container.get_groups(sample_key, mask)
    design, contexts = build_design(
        datasets, keys, n_factors, deserialize_param(n_specific), deserialize_param(penalty)
    )
    limit = get_default_cells_per_dataset(len(datasets)) if cells_per_dataset is None else cells_per_dataset
    check_count("cells_per_dataset", limit, minimum=MIN_CELLS)

    options: dict[str, Any] = {
        "layer": layer,
        "use_raw": use_raw,
        "input_scale": input_scale,
        "mask_obs": mask,
        "mask_var": mask_var,
    }
    matrix = read_matrix(container, "nonnegative" if log_input else "counts", layout="csr", n_jobs=n_jobs, **options)
    if log_input and matrix.is_linear:
        raise ValueScaleError(
            f"log_input=True, but {matrix.origin} holds counts or linear values. Omit log_input or, if they are "
            "logarithms, pass input_scale='log1p' or 'log2'."
        )
    moments = compute_fraction_moments(matrix.rows, datasets.codes)
    selected = _select_genes(matrix, datasets, moments, gene_selection, n_top_genes, liger_threshold)
    n_used = design.get_active_mask(design.factor_contexts).sum(axis=1).max()
    if n_used > min(len(selected), len(datasets.codes)):
        raise InputError(
            f"A cell would have {n_used} programs, but there are only {len(datasets.codes):,} cells and "
            f"{len(selected):,} selected genes. Lower n_shared or n_specific."
        )
    factors = compute_gene_factors(moments)
    fit = fit_programs(
        matrix.rows,
        datasets.codes,
        samples.codes,
        factors,
        selected,
        design,
        rule=consensus,
        auto_rank=n_shared is None and not is_paper,
        n_runs=n_runs,
        cells_per_dataset=limit,
        rng=np.random.default_rng(rng),
        threads=matrix.threads,
    )

    names = ["Baseline" if is_baseline else f"Program_{i + 1}" for i, is_baseline in enumerate(fit.consensus.baseline)]
    model = {
        "selected": selected,
        "programs": fit.consensus.programs,
        "factors": factors[:, selected],
        "pooled_factors": compute_gene_factors(pool_moments(moments))[0, selected],
        "depth_shares": pool_moments(moments).mean[0],
        "log_input": log_input,
        **(vars(describe_normalization(matrix, selected)) if log_input else {}),
        "dataset_keys": list(datasets.table.columns),
        "dataset_values": convert_to_strings(datasets.table).to_numpy(dtype=object),
        "contexts": contexts,
        "scopes": fit.scopes,
        "reach": fit.scope_mask,
        "restrict_usages": is_paper,
    }
    baseline = np.flatnonzero(fit.consensus.baseline).tolist()
    result = Components(names, "usage", fit.usages, mask, matrix.genes, fit.loadings, fit.scores, model, baseline)
    fields = build_component_fields(container, key_added, result, None if use_raw else np.flatnonzero(matrix.var_mask))
    runs = [(run.n_shared, run.objective, run.n_iterations) for run in fit.runs]
    fields.uns |= {
        "input": matrix.origin,
        "context_keys": keys,
        "programs": _build_program_table(fit, names, contexts, datasets),
        "presence": _build_presence_table(fit, names, datasets),
        "runs": pd.DataFrame(runs, columns=["n_factors", "objective", "n_iterations"]),
        "n_unconfirmed": fit.n_unconfirmed,
    }
    return writer.write(fields, params)


def _get_datasets(container: Container, keys: list[str], dataset_key: str | None, mask: Array) -> Groups:
    if not keys:
        raise InputError("context_keys is empty. Name a column of .obs, such as the cohort or the treatment.")
    datasets = container.get_groups(list(dict.fromkeys([*keys, *as_names(dataset_key)])), mask)
    if datasets.sizes.max() < MIN_CELLS:
        raise InputError(
            f"The largest dataset made by {format_items(datasets.table.columns)} has {datasets.sizes.max()} cells, but "
            f"programs need at least {MIN_CELLS}. Name coarser columns, or pass more cells."
        )
    return datasets


def _select_genes(
    matrix: Matrix, datasets: Groups, moments: Moments, rule: str, n_top_genes: int | None, threshold: float
) -> Array:
    if rule == "dispersion":
        selected, hint = select_hvg_by_dispersion(moments, n_top_genes, matrix.threads), "Pass more genes."
    else:
        selected = select_hvg_by_liger(
            matrix.rows, datasets.codes, moments, threshold, in_all=rule == "liger_intersection"
        )
        hint = "Lower liger_threshold, or use gene_selection='dispersion'."
    if len(selected) < _MIN_GENES:
        raise InputError(f"Only {len(selected)} genes were selected, but programs need {_MIN_GENES} or more. {hint}")
    pooled = pool_moments(moments)
    if np.all(pooled.variance <= _MIN_SQUARED_CV * pooled.mean**2):
        raise InputError(f"All cells in {matrix.origin} have identical gene fractions. Check the matrix and mask_obs.")
    return selected


def _build_program_table(fit: GmdfFit, names: list[str], contexts: pd.DataFrame, datasets: Groups) -> pd.DataFrame:
    scope_contexts = contexts.reindex(fit.scopes).reset_index(drop=True)
    keys, values = scope_contexts["key"], scope_contexts["value"]
    general = np.where(fit.scopes == PARTIAL, "partial", "shared")
    moments = compute_column_moments(RowBlocks.from_matrix(fit.usages), datasets.codes, len(datasets))
    n_cells, totals, squares = (
        (fit.scope_mask * x).sum(axis=0) for x in (moments.n_rows, moments.total, moments.squares)
    )
    return pd.DataFrame(
        {
            "component": names,
            "scope": np.where(fit.scopes < 0, general, keys.map(str) + "=" + values.map(str)),
            "context_key": keys,
            "context_value": values,
            "baseline": fit.consensus.baseline,
            "support": fit.consensus.support,
            "n_datasets": fit.scope_mask.sum(axis=0),
            "usage_cv": np.sqrt(np.maximum(n_cells * squares / np.where(totals > 0, totals**2, np.inf) - 1, 0)),
        }
    )


def _build_presence_table(fit: GmdfFit, names: list[str], datasets: Groups) -> pd.DataFrame:
    presence = fit.presence
    return pd.DataFrame(
        {
            "component": np.repeat(names, len(datasets)),
            "dataset": np.tile(datasets.labels, len(names)),
            "correlation": presence.correlation.T.ravel(),
            "level": presence.level.T.ravel(),
            "present": presence.present.T.ravel(),
            "decided": presence.decided.T.ravel(),
        }
    )
