"""Simulated cohorts with shared and context-specific gene modules."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from cytostate._api import public_function
from cytostate._errors import InputError
from cytostate._validation import check_count

_BLOCK_SIZE = 2048
_USAGE_SHAPE = 0.5
_MODULE_STRENGTH = 2.0


@public_function
def cohorts(
    n_cells: Sequence[int] = (400, 300, 200),
    n_genes: int = 600,
    *,
    n_shared: int = 3,
    n_specific: int = 1,
    cancer_types: Sequence[str] | None = None,
    module_size: int = 40,
    n_samples: int = 4,
    depth: float = 800,
    rng: int | np.random.Generator | None = 0,
) -> AnnData:
    """Simulate scRNA-seq counts of several cohorts, with shared, cancer-type and cohort-specific gene modules.

    A cell's rates are a baseline, which differs a little between cohorts, plus each module of its contexts times a
    gamma-distributed usage. Counts are Poisson, with a log-normal library size.

    Parameters
    ----------
    n_cells
        The size of each cohort.
    n_genes
        The number of genes.
    n_shared
        The number of modules that all cohorts have.
    n_specific
        The number of modules of each cohort, and of each cancer type.
    cancer_types
        The cancer type of each cohort, for a nested design.
    module_size
        The number of genes in a module. Modules do not overlap.
    n_samples
        The number of samples in each cohort.
    depth
        The median library size.

    Returns
    -------
    Sparse counts in `.X`, and `.obs["cohort"]`, `.obs["sample"]` and, if given, `.obs["cancer_type"]`. The truth is in
    `.obsm["true_usages"]`, `.varm["true_programs"]` and `.uns["true_scopes"]`, whose entries are `"shared"` or
    `"<column>=<value>"`.

    Examples
    --------
    >>> import cytostate as cs
    >>> cs.datasets.cohorts((100, 50), n_shared=1).uns["true_scopes"].tolist()
    ['shared', 'cohort=cohort_1', 'cohort=cohort_2']
    """
    generator = np.random.default_rng(rng)
    obs = _build_obs(
        [check_count("n_cells", size) for size in n_cells], cancer_types, check_count("n_samples", n_samples)
    )
    scopes = {"shared": np.ones(len(obs), dtype=bool)}
    for column in obs.columns.drop("sample"):
        scopes |= {f"{column}={value}": (obs[column] == value).to_numpy() for value in obs[column].cat.categories}
    sizes = check_count("n_shared", n_shared, minimum=0), check_count("n_specific", n_specific, minimum=0)
    module_scopes = [scope for scope in scopes for _ in range(sizes[scope != "shared"])]
    check_count("n_genes", n_genes, minimum=max(len(module_scopes) * check_count("module_size", module_size), 1))

    baseline = generator.lognormal(0, 1, n_genes)
    programs, usages = np.zeros((n_genes, len(module_scopes))), np.zeros((len(obs), len(module_scopes)))
    shuffled = generator.permutation(n_genes)
    for module, module_scope in enumerate(module_scopes):
        genes = shuffled[module * module_size : (module + 1) * module_size]
        programs[genes, module] = _MODULE_STRENGTH * baseline.mean() * generator.uniform(0.5, 1.5, module_size)
        usages[:, module] = generator.gamma(_USAGE_SHAPE, 1 / _USAGE_SHAPE, len(obs)) * scopes[module_scope]
    baselines = baseline * generator.lognormal(0, 0.2, (len(n_cells), n_genes))
    library_sizes = depth * generator.lognormal(0, 0.3, len(obs))
    blocks = []
    for start in range(0, len(obs), _BLOCK_SIZE):
        rows = slice(start, start + _BLOCK_SIZE)
        rates = baselines[obs["cohort"].cat.codes.iloc[rows]] + usages[rows] @ programs.T
        rates *= (library_sizes[rows] / rates.sum(axis=1))[:, None]
        blocks.append(sparse.csr_matrix(generator.poisson(rates), dtype=np.float32))
    return AnnData(
        sparse.vstack(blocks, format="csr"),
        obs=obs,
        var=pd.DataFrame(index=[f"gene_{i + 1}" for i in range(n_genes)]),
        obsm={"true_usages": usages.astype(np.float32)},
        varm={"true_programs": programs.astype(np.float32)},
        uns={"true_scopes": np.array(module_scopes, dtype=object)},
    )


def _build_obs(sizes: list[int], cancer_types: Sequence[str] | None, n_samples: int) -> pd.DataFrame:
    cohort = np.repeat(np.arange(len(sizes)), sizes)
    names = [f"cohort_{i + 1}" for i in range(len(sizes))]
    obs = pd.DataFrame(index=[f"cell_{i + 1}" for i in range(len(cohort))])
    if cancer_types is not None:
        if len(cancer_types) != len(sizes):
            raise InputError(f"cancer_types needs an entry for each of {len(sizes)} cohorts; got {len(cancer_types)}.")
        obs["cancer_type"] = pd.Categorical(cancer_types)[cohort]
    obs["cohort"] = pd.Categorical.from_codes(cohort, names)
    samples = [f"{name}_sample_{i + 1}" for name in names for i in range(n_samples)]
    codes = cohort * n_samples + np.arange(len(cohort)) % n_samples
    obs["sample"] = pd.Categorical.from_codes(codes, samples).remove_unused_categories()
    return obs
