"""The decorator of public functions: shared parameter documentation and a single-threaded BLAS."""

import inspect
import re
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from cytostate._numerics.parallel import limit_blas_threads

P = ParamSpec("P")
R = TypeVar("R")

_PARAMETER_DESCRIPTIONS = {
    "data": "An AnnData, or a MuData or SpatialData together with `mod`.",
    "key": "The name under which the result was stored.",
    "mod": "The modality of a MuData, or the table of a SpatialData, to use. Needed only if there are several.",
    "layer": "The layer to read instead of the default matrix.",
    "use_raw": "Read `.raw`.",
    "input_scale": (
        'The scale of the matrix: `"counts"`, `"linear"` (TPM, FPKM, CPM, array intensities), `"log1p"` (natural log '
        'of 1 + x) or `"log2"` (log2 of 1 + x). `"auto"` detects it from the values and from `.uns["log1p"]`.'
    ),
    "reference_scale": "The scale of the matrix of `reference`, as for `input_scale`.",
    "use_rep": "The embedding in `.obsm` to read.",
    "mask_obs": "The observations to use: a boolean array, or the name of a boolean column of `.obs`.",
    "mask_var": "The genes to use: a boolean array, or the name of a boolean column of `.var`.",
    "gene_symbols": "The column of `.var` whose names are matched instead of `.var_names`.",
    "sample_key": "The column of `.obs` that names each observation's sample.",
    "batch_key": "The column of `.obs` that names each observation's batch.",
    "dataset_key": "The column of `.obs` that names each observation's dataset.",
    "spatial_key": "The coordinates in `.obsm`.",
    "key_added": "The name under which to store the result.",
    "copy": "Return a modified copy instead of writing to `data`.",
    "rng": "A seed or a NumPy generator. `None` seeds from system entropy.",
    "n_jobs": (
        "The number of threads, which does not change the result. `None` and -1 use every core that the process may "
        "use, and -2 all but one."
    ),
    "components": "The components to draw, by name or index. By default all.",
    "samples": "The samples to draw. By default all.",
    "basis": "The embedding in `.obsm`, with or without its `X_`. By default a UMAP, a t-SNE or a PCA, in that order.",
    "color": "The column of `.obs`, component or gene to colour by.",
    "size": "The area of a point, in square points. By default it decreases with the number of points.",
    "cmap": "The colour map for numbers. By default viridis, or blue to red around 0 for signed values.",
    "vmin": "The lower limit of the colour scale. By default the 0.2nd percentile.",
    "vmax": "The upper limit of the colour scale. By default the 99.8th percentile.",
    "ncols": "The number of panels in a row.",
    "ax": "The axes to draw on, one for each panel, or a figure or subfigure to fill. By default a new figure is made.",
    "show": "Call `matplotlib.pyplot.show`. A notebook shows a figure with several panels when the cell ends.",
}
_PARAMETERS_SECTION = re.compile(r"^Parameters\n-+\n(.*?)(?=\n\n\w[\w ]*\n-+\n|\Z)", re.MULTILINE | re.DOTALL)
_PARAMETER_ENTRY = re.compile(r"^\**(\w+).*(?:\n(?: .*)?$)*", re.MULTILINE)


def public_function(function: Callable[P, R]) -> Callable[P, R]:
    """Add the shared parameter descriptions to a function's docstring, and limit BLAS to one thread while it runs."""

    @wraps(function)
    def call_with_blas_limit(*args: P.args, **kwargs: P.kwargs) -> R:
        with limit_blas_threads():
            return function(*args, **kwargs)

    def complete_parameters(section: re.Match[str]) -> str:
        entries = {name: f"{name}\n    {text}" for name, text in _PARAMETER_DESCRIPTIONS.items()}
        entries |= {entry[1]: entry[0].rstrip() for entry in _PARAMETER_ENTRY.finditer(section[1])}
        names = inspect.signature(function).parameters
        return "Parameters\n----------\n" + "\n".join(entries[name] for name in names if name in entries)

    call_with_blas_limit.__doc__ = _PARAMETERS_SECTION.sub(complete_parameters, inspect.getdoc(function) or "")
    return call_with_blas_limit
