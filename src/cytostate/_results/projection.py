"""Input and output of the projection of new observations onto a stored component model."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cytostate._data.container import Container
from cytostate._data.gene_names import GeneIdentifiers, find_genes, match_genes
from cytostate._data.matrix import Expect, InputScale, Matrix, read_matrix
from cytostate._numerics.blocks import Array, Layout

from .components import Components, build_component_fields, list_component_fields
from .keys import get_error_key
from .store import Fields, Writer, expand_to_all_obs


@dataclass
class Query:
    """The observations to project, and the arguments that select their matrix."""

    container: Container
    key: str  # the projection's key_added
    mask: Array
    layer: str | None = None
    use_raw: bool = False
    use_rep: str | None = None
    gene_symbols: str | None = None
    min_overlap: float = 0.5
    n_jobs: int | None = None
    input_scale: InputScale = "auto"
    report: dict[str, Any] = field(default_factory=dict)  # input location and gene overlap, stored in .uns
    reference: Container | None = None  # the object with the model, whose `.var` may have further gene identifiers

    def get_model_identifiers(self, genes: Array) -> GeneIdentifiers:
        """Return the identifiers under which to match the model's `genes`."""
        return genes if self.reference is None else self.reference.look_up_gene_identifiers(genes)

    def find_genes(self, genes: Array, matrix: Matrix) -> Array:
        """Return the column of `matrix` for each of the model's `genes`, or -1."""
        return find_genes(self.get_model_identifiers(genes), matrix.identifiers)

    def read(
        self, expect: Expect, genes: Array, *, layout: Layout = "any", dtype: DTypeLike = np.float32
    ) -> tuple[Matrix, Array]:
        """Return the matrix with all of its genes, and the column index of each of `genes`, or -1. Sets `report`."""
        matrix = read_matrix(
            self.container,
            expect,
            layer=self.layer,
            use_raw=self.use_raw,
            input_scale=self.input_scale,
            mask_obs=self.mask,
            gene_symbols=self.gene_symbols,
            layout=layout,
            dtype=dtype,
            n_jobs=self.n_jobs,
        )
        obs_names, model_genes = self.container.adata.obs_names, self.get_model_identifiers(genes)
        columns = match_genes(
            model_genes, matrix.identifiers, source="the model", min_fraction=self.min_overlap, obs_names=obs_names
        )
        self.report = {"input": matrix.origin, "n_genes_matched": int((columns >= 0).sum()), "n_genes": len(genes)}
        return matrix, columns


@dataclass(frozen=True)
class Projection:
    """The weights and reconstruction errors of the observations in `Query.mask`."""

    weights: Array  # (n_masked, n_components)
    error: Array | None  # (n_masked,)
    error_kind: str  # short description of the error metric
    extra: Fields = field(default_factory=Fields)  # method-specific fields, for all observations


def make_projection_writer(container: Container, key: str, method: str, function: str, copy: bool) -> Writer:
    """Return the writer for a call of `function` that projects a model of `method`."""
    output_fields = [*list_component_fields(key), f"obs/{get_error_key(key)}"]
    return Writer(container, key, method, copy=copy, output_fields=output_fields, function=function)


def build_projection_fields(
    query: Query, model: Components, entry: Mapping[str, Any], projection: Projection, inherited_fields: Sequence[str]
) -> Fields:
    """Build the fields of a projection. `inherited_fields` are copied from `entry`, the model's ``.uns[key]``."""
    result = replace(model, weights=projection.weights, mask=query.mask, model=deepcopy(dict(model.model)))
    var_indices = query.container.find_genes(query.get_model_identifiers(model.genes), query.gene_symbols)
    fields = build_component_fields(query.container, query.key, result, var_indices)
    if projection.error is not None:
        fields.obs[get_error_key(query.key)] = expand_to_all_obs(projection.error, query.mask)
    fields.uns |= {name: deepcopy(entry[name]) for name in inherited_fields if name in entry}
    fields.uns |= {"projected": True, "error_kind": projection.error_kind, **query.report}
    for attribute, extra in vars(projection.extra).items():
        getattr(fields, attribute).update(extra)
    return fields
