"""Simulated tumours with strong patient effects and recurrent programs."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from cytostate._api import public_function
from cytostate._validation import check_count

_PROGRAMS = ["all_1", "all_2", "all_3", "half_1", "half_2", "private_1", "private_2"]
_GENES_PER_PROGRAM = 50


@public_function
def tumours(
    n_tumours: int = 12,
    n_cells: int = 200,
    *,
    n_genes: int = 1000,
    patient_effect: float = 0.8,
    rng: int | np.random.Generator | None = 0,
) -> AnnData:
    """Simulate scRNA-seq counts of cancer cells, with programs in all, in half and in one of the tumours.

    Each program raises 50 genes up to sixfold in some of the cells of the tumours that have it. `half_1` is in the
    tumours of group B, whose patients also die sooner; `half_2` is in the first half of the tumours.

    Parameters
    ----------
    n_tumours
        The number of tumours.
    n_cells
        The number of cells in each.
    n_genes
        The number of genes; at least 350.
    patient_effect
        The standard deviation of each gene's log expression between tumours.
    rng
        A seed or a NumPy generator.

    Returns
    -------
    Counts in `.X`; `tumour`, `group`, `months` and `died` in `.obs`; each gene's `program` in `.var`; and each
    cell's true activity of each program in `.obsm["true_activity"]`.

    Examples
    --------
    >>> import cytostate as cs
    >>> cs.datasets.tumours().shape
    (2400, 1000)
    """
    check_count("n_genes", n_genes, minimum=len(_PROGRAMS) * _GENES_PER_PROGRAM)
    generator = np.random.default_rng(rng)
    order = np.arange(check_count("n_tumours", n_tumours, minimum=2))
    present = np.column_stack(
        [*[order >= 0] * 3, order % 2 == 1, order < n_tumours / 2, order == 0, order == order[-1]]
    )
    program = generator.permutation(n_genes) // _GENES_PER_PROGRAM
    program[program >= len(_PROGRAMS)] = -1
    fold_changes = (program == np.arange(len(_PROGRAMS))[:, None]) * generator.uniform(2, 5, n_genes)
    baseline = generator.lognormal(0, 1, n_genes)

    tumour = np.repeat(order, check_count("n_cells", n_cells))
    activity = generator.beta(0.3, 1.2, (len(tumour), len(_PROGRAMS))) * present[tumour]
    counts = []
    for tumour_activity in np.split(activity, n_tumours):
        rates = baseline * generator.lognormal(0, patient_effect, n_genes) * (1 + tumour_activity @ fold_changes)
        library_sizes = generator.lognormal(np.log(1.5 * n_genes), 0.35, (n_cells, 1))
        counts.append(
            sparse.csr_matrix(generator.poisson(library_sizes * rates / rates.sum(axis=1, keepdims=True)), dtype="f4")
        )

    event_time, censoring_time = (
        generator.exponential(np.where(order % 2, 15, 45)),
        generator.uniform(30, 80, n_tumours),
    )
    obs = pd.DataFrame(
        {
            "tumour": pd.Categorical.from_codes(tumour, [f"T{i + 1}" for i in order]),
            "group": pd.Categorical.from_codes(tumour % 2, ["A", "B"]),
            "months": np.minimum(event_time, censoring_time).round(1)[tumour],
            "died": (event_time <= censoring_time)[tumour],
        },
        index=[f"cell_{i}" for i in range(len(tumour))],
    )
    var = pd.DataFrame(
        {"program": pd.Categorical.from_codes(program, _PROGRAMS)}, [f"gene_{i}" for i in range(n_genes)]
    )
    truth = pd.DataFrame(activity.astype(np.float32), obs.index, _PROGRAMS)
    return AnnData(sparse.vstack(counts, format="csr"), obs=obs, var=var, obsm={"true_activity": truth})
