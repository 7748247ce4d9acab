"""Records of how the training cells were embedded, from which `tl.project` embeds new cells.

They are stored as ``model["recipe"]``. The field names and the values of `kind` are stored keys.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, get_args

from cytostate._data.normalization import Normalization
from cytostate._methods.archetypes.log_pca import LogPca
from cytostate._methods.archetypes.pca import LinearBasis
from cytostate._numerics.blocks import Array
from cytostate._results.serialization import deserialize_dataclass


@dataclass(frozen=True)
class LogCountPreprocessing:
    """PCA of log-normalised highly variable genes."""

    pca: LogPca
    genes: Array  # the names of the highly variable genes
    count_genes: Array  # the genes that were summed to the library size
    count_shares: Array  # their fractions of all counts
    kind: str = "log_counts"


@dataclass(frozen=True)
class SqrtCountPreprocessing:
    """PCA of the square root of counts per 10,000, in models that version 0.1 stored."""

    basis: LinearBasis
    count_genes: Array  # the genes that were summed to the library size
    count_shares: Array  # their fractions of all counts
    kind: str = "counts"


@dataclass(frozen=True)
class MatrixPreprocessing:
    """PCA of a matrix as the user normalised it."""

    basis: LinearBasis
    normalization: Normalization  # before any gene scaling
    scaling: Mapping[str, Any] | None = None  # "mean", "std" and the bounds "least" and "most" of `sc.pp.scale`
    kind: str = "matrix"


@dataclass(frozen=True)
class MagicPreprocessing:
    """The smoothed embedding of `pp.magic`."""

    magic: Mapping[str, Any]
    kind: str = "magic"


@dataclass(frozen=True)
class ExternalEmbedding:
    """An entry of `.obsm` that cannot be computed from genes."""

    name: str
    kind: str = "embedding"


Preprocessing: TypeAlias = (
    LogCountPreprocessing | SqrtCountPreprocessing | MatrixPreprocessing | MagicPreprocessing | ExternalEmbedding
)


def deserialize_preprocessing(stored: Mapping[str, Any]) -> Preprocessing:
    """Rebuild the record from ``model["recipe"]``. Version 0.1 stored `scale` and only the steps that applied."""
    classes = {cls.kind: cls for cls in get_args(Preprocessing)}
    stored = {"scaling": None, **stored}
    if stored["kind"] == "matrix" and "normalization" not in stored:
        scale, target_sum = "log" if stored["scaling"] else stored["scale"], stored.get("target_sum")
        stored["normalization"] = vars(Normalization(scale, None if target_sum is None else math.e, target_sum))
    return deserialize_dataclass(classes[stored["kind"]], stored)
