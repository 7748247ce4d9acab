"""magic-impute and scprep, which are GPL and pin pandas."""

import magic
import numpy as np
import scprep


def run_magic(values):
    operator = magic.MAGIC(n_jobs=-1, random_state=0, verbose=0)
    return operator.fit_transform(values, genes="all_genes").astype(np.float32, copy=False)


def run_dremi(x, columns):
    return [scprep.stats.knnDREMI(x, y, n_jobs=-1) for y in columns]
