"""The common stored form of archetypes, cell types, topics and programs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd

from cytostate._data.container import Container
from cytostate._data.gene_names import find_genes_in_order, is_ensembl_id
from cytostate._errors import InputError
from cytostate._numerics.blocks import Array
from cytostate._validation import make_key_error

from .keys import get_fit_id_key, get_score_key, get_weights_key
from .serialization import serialize_value
from .store import UNCOMMITTED, Fields, expand_labels, expand_to_all_obs, read_result

WeightsKind: TypeAlias = Literal["simplex", "zscore", "usage", "module"]

COMMITMENT_THRESHOLD = 0.5


@dataclass(frozen=True)
class Components:
    """A component result in memory."""

    names: Sequence[str]
    weights_kind: WeightsKind
    weights: Array  # (mask.sum(), n_components)
    mask: Array  # (n_obs,) bool: the observations that have weights
    genes: Array  # (n_genes,) names; empty if the model was fitted on an embedding that cannot be decoded
    loadings: Array  # (n_genes, n_components)
    scores: Array  # (n_genes, n_components); marker genes have the largest scores
    model: Mapping[str, Any]  # further parameters that projection needs
    baseline: Sequence[int] = ()  # indices of the components that represent the mean observation

    def get_index(self, component: str | int) -> int:
        """Return the index of a component that is specified by name or by index."""
        if isinstance(component, int | np.integer) and 0 <= component < len(self.names):
            return int(component)
        if component not in self.names:
            raise make_key_error(component, "the components", self.names)
        return list(self.names).index(str(component))

    def assign_labels(self, threshold: float | None = None) -> pd.Categorical:
        """Label each observation with its dominant component, or "uncommitted" if that weight is <= `threshold`.

        The default `threshold` is 0.5 for simplex weights and 0 otherwise. Baseline components are never assigned.
        """
        if self.weights_kind == "module":
            raise InputError(
                "Module scores have no common baseline, so a cell's largest score does not identify its topic. "
                "Project with method='fold_in', or compare cells with cs.tl.bin_cells."
            )
        if threshold is None:
            threshold = COMMITMENT_THRESHOLD if self.weights_kind == "simplex" else 0.0
        weights = np.array(self.weights, dtype=np.float32)
        weights[:, list(self.baseline)] = -np.inf
        dominant = weights.argmax(axis=1)
        codes = np.where(weights[np.arange(len(weights)), dominant] > threshold, dominant, len(self.names))
        return expand_labels(codes, [*self.names, UNCOMMITTED], self.mask)


def list_component_fields(key: str) -> list[str]:
    """Return the paths that every component result writes, for `Writer`'s `output_fields`."""
    return [f"obsm/{get_weights_key(key)}", f"varm/{key}", f"varm/{get_score_key(key)}", f"obs/{get_fit_id_key(key)}"]


def build_component_fields(
    container: Container, key: str, result: Components, var_indices: Array | None = None
) -> Fields:
    """Build the fields common to all component results; a method adds its specific fields before writing.

    `var_indices` holds the index in `.var` of each model gene, or -1. By default, genes are matched by name.
    """
    adata = container.adata
    loadings, scores = result.loadings.astype(np.float32), result.scores.astype(np.float32)
    model = serialize_value({**result.model, "genes": result.genes, "loadings": loadings, "scores": scores})
    indices = find_genes_in_order(result.genes, adata.var_names) if var_indices is None else var_indices

    def expand_to_all_genes(values: Array) -> Array:
        expanded = np.zeros((adata.n_vars, len(result.names)), dtype=np.float32)
        expanded[indices[indices >= 0]] = values[indices >= 0]
        return expanded

    fields = Fields(
        uns={
            "names": list(result.names),
            "weights_kind": result.weights_kind,
            "baseline": np.asarray(result.baseline, dtype=np.int64),
            "model": model,
        },
        obsm={get_weights_key(key): expand_to_all_obs(result.weights, result.mask)},
        varm={key: expand_to_all_genes(loadings), get_score_key(key): expand_to_all_genes(scores)},
    )
    fields.set_fit_id(key, adata.n_obs, model)
    if is_ensembl_id(result.genes).any():  # their symbols are in `.var`, and would not survive a gene subset
        fields.uns["gene_identifiers"] = container.look_up_gene_identifiers(result.genes)
    return fields


def is_components(entry: Mapping[str, Any]) -> bool:
    """Return whether a `.uns` entry is a component result."""
    return "weights_kind" in entry


def read_components(container: Container, key: str, *methods: str) -> Components:
    """Read a stored component result; raise `InputError` if it is stale."""
    adata = container.adata
    entry = read_result(container, key, *methods)
    if not is_components(entry):
        raise InputError(
            f"{key!r} is a result of {entry['method']}, which has no components. "
            "Pass the key of a result with archetypes, cell types, topics or programs."
        )
    if get_weights_key(key) not in adata.obsm:
        raise InputError(f"The result {key!r} is stale: its .obsm[{get_weights_key(key)!r}] is missing. Fit again.")
    if "names" not in entry:
        raise InputError(
            f"The concatenated objects named the components of {key!r} differently, so uns_merge='same' dropped the "
            "names. Apply the same cs.tl.rename to each object, and concatenate them again."
        )
    weights = np.asarray(adata.obsm[get_weights_key(key)])
    mask = ~np.isnan(weights[:, 0])
    model = entry["model"]
    return Components(
        names=entry["names"].tolist(),
        weights_kind=entry["weights_kind"],
        weights=weights if mask.all() else weights[mask],
        mask=mask,
        genes=np.asarray(model["genes"]).astype(object),
        loadings=np.asarray(model["loadings"]),
        scores=np.asarray(model["scores"]),
        model=model,
        baseline=entry["baseline"].tolist(),
    )


def require_genes(result: Components, key: str) -> Components:
    """Return `result`, or raise `InputError` if it has no gene loadings."""
    if len(result.genes) == 0:
        raise InputError(
            f"{key!r} was fitted on an embedding that cannot be decoded to genes, so it has no loadings. "
            "Fit it on the expression matrix, or on a PCA whose loadings are in .varm."
        )
    return result


def get_program_scope(container: Container, key: str, index: int) -> tuple[Array, list[str]]:
    """Return the mask of observations in which component `index` is active, and the `.obs` columns that define it.

    Only a result with a ``programs`` table restricts its components. A test outside the mask is circular.
    """
    entry = container.adata.uns[key]
    all_obs_mask = np.ones(container.adata.n_obs, dtype=bool)
    if "programs" not in entry or (program := entry["programs"].iloc[index])["scope"] == "shared":
        return all_obs_mask, []
    is_partial = program["scope"] == "partial"
    columns = np.asarray(entry["model"]["dataset_keys"]).tolist() if is_partial else [program["context_key"]]
    if not all(map(container.has_column, columns)):
        return ~all_obs_mask, columns
    groups = container.get_groups(columns, missing=True)
    if is_partial:
        datasets = pd.unique(entry["presence"]["dataset"].to_numpy(dtype=object))
        active_groups = datasets[np.asarray(entry["model"]["reach"])[:, index]]
    else:
        active_groups = [str(program["context_value"])]
    return np.append(np.isin(groups.labels, active_groups), False)[groups.codes], columns
