"""Selection of the matrix that a call reads, and its conversion to the scale that the call needs."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike

from cytostate._errors import InputError, ValueScaleError
from cytostate._messages import logger
from cytostate._numerics.blocks import Array, Layout, as_dense
from cytostate._numerics.moments import invert_log_block
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._numerics.row_blocks import RowBlocks
from cytostate._numerics.row_summary import RowSummary, sample_rows, summarize_rows
from cytostate._validation import check_choice, make_key_error

from .backends import is_sparse, load_values, open_rows
from .container import Container, Mask
from .value_scale import Scale, ValueScale, classify_linear, detect_scale, find_possible_log_rows

InputScale: TypeAlias = Literal["auto", "counts", "linear", "log1p", "log2"]
Expect: TypeAlias = Literal[
    "counts", "linear", "linear_or_log", "linear_or_signed", "nonnegative", "finite", "anything"
]

_DECLARED_SCALES = {
    "counts": ValueScale("counts"),
    "linear": ValueScale("normalized"),
    "log1p": ValueScale("log", math.e),
    "log2": ValueScale("log", 2.0),
}
# The scales that need no conversion. "counts" prefers counts to normalised values; "linear" has no preference.
_ACCEPTED_SCALES: dict[Expect, tuple[Scale, ...]] = {
    "counts": ("counts", "normalized"),
    "linear": ("counts", "normalized"),
    "linear_or_log": ("counts", "normalized", "log"),
    "linear_or_signed": ("counts", "normalized", "log", "signed"),
    "nonnegative": ("counts", "normalized", "log", "unknown"),
    "finite": ("counts", "normalized", "log", "unknown", "signed"),
    "anything": ("counts", "normalized", "log", "unknown", "signed", "mixed"),
}
_MAX_INVERTIBLE_LOG = 60  # larger values overflow float32 in sums of squares


@dataclass(frozen=True)
class Matrix:
    """The selected observations and genes of a validated matrix."""

    rows: RowBlocks
    threads: ThreadExecutor  # for work in this process that is not a pass over `rows`
    genes: Array  # the names of the columns
    obs_mask: Array  # over the container's observations
    var_mask: Array  # over the container's genes, or those of `.raw`
    layer: str | None
    use_raw: bool
    scale: Scale  # of `rows`, after any conversion
    log_base: float | None  # set if `rows` are known to hold log(1 + x)
    stored: Any  # the full, unconverted matrix
    summary: RowSummary  # of the selected part of `stored`
    identifiers: pd.DataFrame  # the identifier table of the selected genes, for the gene matcher

    @property
    def finite(self) -> bool:
        """Whether there is no NaN or inf, which only ``expect="anything"`` allows."""
        return not self.summary.n_nonfinite.any()

    @property
    def is_linear(self) -> bool:
        """Whether `rows` hold counts or normalised linear values."""
        return self.scale in ("counts", "normalized")

    @property
    def sparse(self) -> bool:
        """Whether the stored matrix is sparse, whatever the layout of `rows`."""
        return is_sparse(self.stored)

    @property
    def origin(self) -> str:
        """The location of the matrix, for messages and stored results."""
        return ".raw.X" if self.use_raw else ".X" if self.layer is None else f".layers[{self.layer!r}]"


def read_matrix(container: Container, expect: Expect, *, is_reference: bool = False, **options: Any) -> Matrix:
    """Read the named matrix or, by default, the better of `.X` and ``.layers["counts"]`` for `expect`.

    For "counts" and "linear", logs of a known base are inverted. Otherwise values are unchanged. An unusable scale
    raises `ValueScaleError`, which names the arguments of a second object if `is_reference`. See `_open_candidates`
    for `options`.
    """
    scale_argument, layer_argument = (
        ("reference_scale", "reference_layer") if is_reference else ("input_scale", "layer")
    )
    candidates = _open_candidates(container, expect, scale_argument, **options)
    if (matrix := _select_matrix(candidates, expect)) is not None:
        return matrix
    problems = " and ".join(f"{matrix.origin} holds {_describe_scale(container, matrix)}" for matrix in candidates)
    requirement = "counts or linear values" if expect in ("counts", "linear") else "counts, linear or log values"
    raise ValueScaleError(
        f"This call needs {requirement}, but {problems}. If the matrix holds counts, linear values (TPM, FPKM, CPM), "
        f"log(1 + x) or log2(1 + x), pass {scale_argument}='counts', 'linear', 'log1p' or 'log2'. Otherwise select "
        f"an untransformed matrix with {layer_argument}=."
    )


def find_matrix(container: Container, expect: Expect, **options: Any) -> Matrix | None:
    """Return `read_matrix`, or `None` if there is no matrix on a usable scale. All other errors propagate."""
    adata = container.adata
    is_named = options.get("layer") is not None or options.get("use_raw")
    if not is_named and (adata.n_vars == 0 or (adata.X is None and "counts" not in adata.layers)):
        return None
    return _select_matrix(_open_candidates(container, expect, "input_scale", **options), expect)


def to_linear(matrix: Matrix) -> Matrix:
    """Invert a matrix with a known `log_base`. Any other matrix is returned unchanged."""
    if matrix.log_base is None:
        return matrix
    rows = matrix.rows.apply(invert_log_block, matrix.log_base)
    rows = rows if matrix.rows.transforms else rows.persist()
    is_expressed = matrix.summary.maximum > 0
    kind = classify_linear(sample_rows(rows, matrix.summary, is_expressed)).kind if is_expressed.any() else "counts"
    logger.info("Inverting the base-%.3g logarithms of %s.", matrix.log_base, matrix.origin)
    return replace(matrix, rows=rows, scale=kind, log_base=None)


def _open_candidates(
    container: Container,
    expect: Expect,
    scale_argument: str,
    *,
    input_scale: InputScale | None = "auto",
    layer: str | None = None,
    use_raw: bool = False,
    mask_obs: Mask = None,
    mask_var: Mask = None,
    gene_symbols: str | None = None,
    layout: Layout = "any",
    dtype: DTypeLike = np.float32,
    n_jobs: int | None = None,
) -> list[Matrix]:
    """Open `.X` and then ``.layers["counts"]``, or the named matrix, until one is on the preferred scale.

    ``input_scale=None`` skips detection, for values that are not expression. With ``layout="csr"``, dense and sparse
    input give identical blocks, and so identical results.
    """
    if input_scale is not None:
        check_choice(scale_argument, input_scale, ("auto", *_DECLARED_SCALES))
    if use_raw and layer is not None:
        raise InputError("Pass either layer or use_raw=True, not both.")
    layers = [layer]
    has_default_counts = layer is None and not use_raw and "counts" in container.adata.layers
    if has_default_counts and "signed" not in _ACCEPTED_SCALES[expect]:
        # A declared scale describes .X, except that "counts" also describes the layer of that name.
        layers = (
            ["counts"]
            if container.adata.X is None
            else [None, "counts"]
            if input_scale in ("auto", "counts")
            else [None]
        )
    stored_matrices = [get_stored_matrix(container, name, use_raw) for name in layers]
    obs_mask, var_mask = container.get_obs_mask(mask_obs), container.get_var_mask(mask_var, use_raw=use_raw)
    identifiers = container.get_gene_identifiers(gene_symbols, use_raw=use_raw)[var_mask]
    genes = identifiers["name"].to_numpy(copy=True)
    threads = ThreadExecutor(n_jobs)
    candidates = []
    for name, stored in zip(layers, stored_matrices, strict=True):
        rows = open_rows(stored, obs_mask, var_mask, layout, dtype, threads)
        summary = summarize_rows(rows)
        matrix = Matrix(
            rows, threads, genes, obs_mask, var_mask, name, use_raw, "unknown", None, stored, summary, identifiers
        )
        if expect != "anything" and not matrix.finite:
            raise InputError(
                f"{matrix.origin} has {summary.n_nonfinite.sum():,.0f} values that are NaN or inf, the first at "
                f"{_locate_value(container, matrix, summary.n_nonfinite > 0, lambda row: ~np.isfinite(row))}. "
                "Replace them, or exclude their observations or genes with mask_obs or mask_var."
            )
        if input_scale in _DECLARED_SCALES and name == layers[-1]:
            scale = _check_declared_scale(container, matrix, scale_argument, input_scale)
        else:
            scale = _detect_matrix_scale(container, matrix, is_expression=input_scale is not None)
        candidates.append(replace(matrix, scale=scale.kind, log_base=scale.log_base))
        if scale.kind in (("counts",) if "counts" in (expect, input_scale) else _ACCEPTED_SCALES[expect]):
            return candidates[-1:]
    return candidates


def _select_matrix(candidates: list[Matrix], expect: Expect) -> Matrix | None:
    accepted = [matrix for matrix in candidates if matrix.scale in _ACCEPTED_SCALES[expect]]
    matrix = next(iter(accepted or [to_linear(matrix) for matrix in candidates if matrix.log_base]), None)
    if matrix is not None:
        logger.info("Reading %s (%s): %d observations x %d features.", matrix.origin, matrix.scale, *matrix.rows.shape)
    return matrix


def _check_declared_scale(container: Container, matrix: Matrix, argument: str, input_scale: str) -> ValueScale:
    """Return the declared scale, unless the values cannot be on it."""
    scale, summary = _DECLARED_SCALES[input_scale], matrix.summary
    if scale.log_base is None and summary.n_negative.any():
        raise ValueScaleError(
            f"{argument}={input_scale!r}, but {matrix.origin} holds {_describe_negative(container, matrix)}."
        )
    if scale.log_base is not None and (is_too_large := summary.maximum > _MAX_INVERTIBLE_LOG).any():
        location = _locate_value(container, matrix, is_too_large, lambda row: row > _MAX_INVERTIBLE_LOG)
        raise ValueScaleError(
            f"{argument}={input_scale!r}, but {matrix.origin} holds values above {_MAX_INVERTIBLE_LOG}, which are not "
            f"logarithms, the first at {location}."
        )
    return ValueScale("signed") if summary.n_negative.any() else scale


def _detect_matrix_scale(container: Container, matrix: Matrix, *, is_expression: bool) -> ValueScale:
    if matrix.summary.n_negative.any():
        return ValueScale("signed")
    if matrix.finite and not matrix.summary.n_fractional.any():
        return ValueScale("counts")
    if not (is_expression and matrix.finite):
        return ValueScale("unknown")
    recorded = _get_recorded_scale(container, matrix)
    scale = detect_scale(matrix.rows, matrix.summary, recorded)
    if scale.log_base is None and not matrix.var_mask.all():
        # Normalisation used all genes, so the masked-out genes carry evidence too.
        rows = open_rows(
            matrix.stored, matrix.obs_mask, np.ones_like(matrix.var_mask), "any", np.float32, matrix.threads
        )
        summary = summarize_rows(rows)
        if not (summary.n_nonfinite.any() or summary.n_negative.any()):
            return detect_scale(rows, summary, recorded)
    return scale


def _get_recorded_scale(container: Container, matrix: Matrix) -> ValueScale | None:
    """Return what `sc.pp.scale` and `sc.pp.log1p` recorded. They do not name a layer, so this applies to no layer."""
    if matrix.layer is not None:
        return None
    if not matrix.use_raw and {"mean", "std"} <= set(container.adata.var.columns):
        return ValueScale("unknown")
    entry = container.adata.uns.get("log1p")
    return ValueScale("log", float(load_values(entry).get("base") or math.e)) if isinstance(entry, Mapping) else None


def _describe_scale(container: Container, matrix: Matrix) -> str:
    if matrix.scale == "signed":
        return _describe_negative(container, matrix)
    if matrix.scale == "mixed":
        name = container.adata.obs_names[matrix.obs_mask][find_possible_log_rows(matrix.summary).argmax()]
        return f"log-transformed values in some observations (the first is {name!r}) and linear values in others"
    return "log-like values of an unknown base" if matrix.scale == "log" else "values on an unknown scale"


def _describe_negative(container: Container, matrix: Matrix) -> str:
    location = _locate_value(container, matrix, matrix.summary.n_negative > 0, lambda row: row < 0)
    return f"negative values, the first at {location}"


def _locate_value(container: Container, matrix: Matrix, row_mask: Array, predicate: Callable[[Array], Array]) -> str:
    """Name the first entry that satisfies `predicate`, in the first row of `row_mask`."""
    row = row_mask.argmax()
    gene = matrix.genes[predicate(as_dense(matrix.rows.take(np.array([row])))[0]).argmax()]
    return f"observation {container.adata.obs_names[matrix.obs_mask][row]!r}, gene {gene!r}"


def get_stored_matrix(container: Container, layer: str | None, use_raw: bool) -> Any:
    """Return the matrix as the user stores it."""
    adata = container.adata
    if use_raw:
        if adata.raw is None:
            raise InputError("use_raw=True, but this object has no .raw. Leave use_raw out, or name a layer.")
        return adata.raw.X
    if layer is not None:
        if layer not in adata.layers:
            raise make_key_error(layer, ".layers", adata.layers)
        return adata.layers[layer]
    if (matrix := adata.X) is None:
        raise InputError("This object has no .X. Name the matrix to use with layer=.")
    return matrix


def get_lossless_dtype(container: Container, layer: str | None, use_raw: bool) -> np.dtype:
    """Return float32 if it represents every value of the matrices that `read_matrix` may select, else float64."""
    adata = container.adata
    if layer is not None or use_raw:
        matrices = [get_stored_matrix(container, layer, use_raw)]
    else:
        matrices = [matrix for matrix in (adata.X, adata.layers.get("counts")) if matrix is not None]
    return np.result_type(np.float32, *(matrix.dtype for matrix in matrices))
