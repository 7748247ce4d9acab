"""Marker genes by differential expression with a mixed model."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._data.matrix import InputScale
from cytostate._errors import InputError
from cytostate._messages import format_items, track_progress, warn_user
from cytostate._methods.expression.markers import (
    MIN_CELLS,
    GroupSums,
    IntersectionUnionTest,
    compare_in_datasets,
    sum_groups,
)
from cytostate._numerics.blocks import Array
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._numerics.row_blocks import RowBlocks
from cytostate._numerics.statistics import compute_fdr
from cytostate._results.features import read_scores
from cytostate._results.keys import get_weights_key
from cytostate._results.serialization import serialize_params
from cytostate._results.store import EXCLUDED, Fields, Writer, find_field_writers
from cytostate._validation import as_names, check_memory, make_key_error

from .log_expression import read_log_expression

MAX_GROUPS = 200
_MAX_FDR = 0.05


@public_function
def markers(
    data: Data,
    groupby: str,
    *,
    sample_key: str,
    key: str | None = None,
    dataset_key: str | None = None,
    groups: Sequence[str] | None = None,
    depth_key: str | None = None,
    max_pvalue: float | None = None,
    max_dataset_pvalue: float = 0.05,
    gene_symbols: str | None = None,
    mod: str | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    input_scale: InputScale = "auto",
    mask_obs: Mask = None,
    mask_var: Mask = None,
    key_added: str = "markers",
    copy: bool = False,
    n_jobs: int | None = None,
) -> "Data | None":
    """Find marker genes by differential expression against every other group, with a random effect per sample.

    In each dataset and for each pair of groups, every gene is fitted by the mixed model
    ``expression ~ group + log(depth) + (1 | sample)``, as by Tooley et al. (2024). One-sided p-values are
    combined over datasets by Fisher's method. A group may vary within samples, like a cell state, or only between
    them, like a treatment. Counts and TPM are turned into log2(TPM/10 + 1); log values are used unchanged.

    Parameters
    ----------
    groupby
        The column of `.obs` with the groups. Cells that have no label, or `"excluded"`, are left out.
    key
        A component result, or scores from :func:`~cytostate.tl.overall_expression`, to test instead of the genes. The
        table then has the columns `key` and `component` in place of `gene` and `fraction`.
    groups
        The groups to compare. By default all, up to 200.
    depth_key
        The column of `.obs` with each cell's library size. By default these are summed from counts; for other input,
        the number of detected genes is used.
    max_pvalue
        The combined p-value below which a gene is a marker; the paper used 1e-10. By default its `fdr` must be below
        0.05.
    max_dataset_pvalue
        A marker must also have a p-value below this against each other group, in every dataset that has both.

    Returns
    -------
    `None`, or a changed copy if `copy`. `.uns["markers"]` holds:

    `table`
        A row per `group` and `gene`, best first: the `rival` group against which the p-value is largest; against it,
        the `effect` on the log scale, averaged over datasets, and the combined `pvalue`; its `fdr`; the `fraction` of
        the group's cells in which the gene is detected; and whether it is a `marker`.
    `comparisons`
        A row per test that was made: `group`, `other`, `dataset`, `n_samples`, and `between_samples`, which is True if
        no sample has both groups.

    Examples
    --------
    >>> import cytostate as cs
    >>> adata = cs.datasets.cohorts((300, 300))
    >>> adata.obs["high"] = adata.obsm["true_usages"][:, 0] > 1
    >>> cs.tl.markers(adata, "high", sample_key="sample", dataset_key="cohort")
    >>> found = adata.uns["markers"]["table"].query("marker and group == 'True'")["gene"]
    >>> set(found[:30]) <= set(adata.var_names[adata.varm["true_programs"][:, 0] > 0])
    True
    """
    params = serialize_params(locals())
    container = Container(data, mod)
    parents = find_field_writers(container, f"obs/{groupby}")
    writer = Writer(container, key_added, "markers", copy=copy, parents=[*dict.fromkeys(parents + as_names(key))])
    for argument, value in (("max_pvalue", max_pvalue), ("max_dataset_pvalue", max_dataset_pvalue)):
        if value is not None and not 0 < value <= 1:
            raise InputError(f"{argument} must be above 0 and at most 1; got {value!r}.")
    mask = container.get_obs_mask(mask_obs)
    if key is not None:
        scores = read_scores(container, key)
        mask &= scores.notna().all(axis=1).to_numpy()
    mask = _select_cells(container, groupby, groups, mask)
    labels, samples, datasets = (container.get_groups(column, mask) for column in (groupby, sample_key, dataset_key))
    entry: dict[str, Any] = {}
    if key is None or depth_key is None:
        options: dict[str, Any] = {"layer": layer, "use_raw": use_raw, "input_scale": input_scale, "n_jobs": n_jobs}
        expression = read_log_expression(
            container, mask_obs=mask, mask_var=mask_var, gene_symbols=gene_symbols, **options
        )
        rows, features, entry["input"] = expression.rows, expression.genes, expression.matrix.origin
    if key is not None:
        rows = RowBlocks.from_matrix(scores.to_numpy()[mask], layout="csr")
        features, entry["input"] = scores.columns.to_numpy(dtype=object), f".obsm[{get_weights_key(key)!r}]"
    if depth_key is None:
        log_sizes = np.log(np.maximum(expression.compute_library_sizes(), 1))
    else:
        log_sizes = np.log(_read_library_sizes(container, depth_key, mask))

    names = labels.labels
    parts, cells = np.unique(labels.codes * len(datasets) + datasets.codes, return_inverse=True)
    n_strata = len(pd.unique(cells * len(samples) + samples.codes))
    check_memory(8 * len(features) * (n_strata + 3 * len(parts)), "Summing each sample", "Pass fewer groups or genes.")
    sums: list[dict[int, GroupSums]] = [{} for _ in names]
    part_sums = sum_groups(rows, cells, samples.codes, log_sizes - log_sizes.mean())
    for part, group_sums in zip(parts, part_sums, strict=True):
        sums[part // len(datasets)][part % len(datasets)] = group_sums

    pairs = list(combinations(range(len(names)), 2))
    results = ThreadExecutor(n_jobs).run(compare_in_datasets, [(sums[a], sums[b]) for a, b in pairs])
    group_tests: dict[int, IntersectionUnionTest] = defaultdict(lambda: IntersectionUnionTest(len(features)))
    tests, untested = [], []
    for (a, b), result in zip(pairs, track_progress(results, "Comparing groups", len(pairs)), strict=True):
        if result is None:
            untested.append(f"{names[a]} and {names[b]}")
            continue
        group_tests[a].add_comparison(b, result, 0)
        group_tests[b].add_comparison(a, result, 1)
        tests += [(names[a], names[b], datasets.labels[dataset], *rest) for dataset, *rest in result.tests]
    _report_untested(untested, len(pairs), sample_key)

    table = _build_table(group_tests, sums, names, features)
    if key is not None:
        table = table.rename(columns={"gene": "component"}).drop(columns="fraction").assign(key=key)
    significant = table["fdr"] < _MAX_FDR if max_pvalue is None else table["pvalue"] < max_pvalue
    table["marker"] = significant & (table.pop("max_pvalue") < max_dataset_pvalue)
    comparisons = pd.DataFrame(tests, columns=["group", "other", "dataset", "n_samples", "between_samples"])
    return writer.write(Fields(uns=entry | {"table": table, "comparisons": comparisons}), params)


def _select_cells(container: Container, groupby: str, groups: Sequence[str] | None, mask: Array) -> Array:
    labelled = container.get_groups(groupby, mask, missing=True)
    names = labelled.labels if len(labelled) else []
    selected = [name for name in names if name != EXCLUDED] if groups is None else [str(g) for g in as_names(groups)]
    for name in set(selected) - set(names):
        raise make_key_error(name, f"the groups of .obs[{groupby!r}]", names)
    if not 2 <= len(set(selected)) <= MAX_GROUPS:
        raise InputError(
            f"Markers need 2 to {MAX_GROUPS} groups, but .obs[{groupby!r}] gives {len(set(selected)):,}. "
            "Name a column of labels, or choose among them with groups=."
        )
    cells = mask.copy()
    cells[mask] = np.append(np.isin(names, selected), False)[labelled.codes]
    return cells


def _read_library_sizes(container: Container, column: str, mask: Array) -> Array:
    library_sizes = container.get_numeric_column(column)[mask]
    if len(invalid := np.flatnonzero(~(np.isfinite(library_sizes) & (library_sizes > 0)))):
        raise InputError(
            f".obs[{column!r}] must be positive in every cell, but is {library_sizes[invalid[0]]:g} in "
            f"{container.adata.obs_names[mask][invalid[0]]!r}. Pass total reads, not their log."
        )
    return library_sizes


def _report_untested(untested: list[str], n_pairs: int, sample_key: str) -> None:
    requirement = (
        f"A comparison needs {MIN_CELLS} cells of both groups in one dataset and, if no sample has both, "
        f"3 samples in .obs[{sample_key!r}]."
    )
    if len(untested) == n_pairs:
        raise InputError(
            f"No two groups can be compared. {requirement} If each dataset has one group, drop dataset_key."
        )
    if untested:
        warn_user(f"Could not compare {format_items(untested, 4)}; markers use the other comparisons. {requirement}")


def _build_table(
    group_tests: dict[int, IntersectionUnionTest], sums: list[dict[int, GroupSums]], names: list[str], genes: Array
) -> pd.DataFrame:
    gene_codes, gene_names = pd.factorize(genes)
    parts = []
    for group, test in sorted(group_tests.items()):
        order = np.lexsort((-test.effect, test.pvalue))
        n_cells = sum(part.sizes.sum() for part in sums[group].values())
        fraction: Array = np.sum([part.n_detected for part in sums[group].values()], axis=0) / n_cells
        statistics = test.other_group, test.effect, test.pvalue, fraction, test.max_pvalue
        columns = np.full(len(genes), group), gene_codes, *statistics
        parts.append([column[order] for column in columns])
    groups, gene, other_group, effect, pvalue, fraction, max_pvalue = map(np.concatenate, zip(*parts, strict=True))
    return pd.DataFrame(
        {
            "group": pd.Categorical.from_codes(groups, names),
            "gene": pd.Categorical.from_codes(gene, gene_names),
            "rival": pd.Categorical.from_codes(other_group, names),
            "effect": effect,
            "pvalue": pvalue,
            "fdr": compute_fdr(pvalue),
            "fraction": fraction,
            "max_pvalue": max_pvalue,
        }
    )
