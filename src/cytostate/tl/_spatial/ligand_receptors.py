"""Ligand-receptor pairs, ranked by their enrichment where a component's weight is high."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._data.gene_names import ALIAS_COLUMN, MATCHING_HINT, find_gene_pairs, get_display_names
from cytostate._data.matrix import InputScale
from cytostate._domain.gene_annotation import annotate_identifiers
from cytostate._domain.resources import fetch_resource
from cytostate._errors import InputError, InputTypeError
from cytostate._messages import format_items
from cytostate._methods.spatial.ligand_receptors import (
    PartnerExpression,
    compute_complex_expression,
    correlate_pair_scores,
)
from cytostate._numerics.blocks import Array
from cytostate._numerics.moments import compute_column_moments
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._numerics.row_blocks import take_columns
from cytostate._results.serialization import serialize_params
from cytostate._results.store import Fields, Writer
from cytostate._validation import make_key_error
from cytostate.tl._expression.log_expression import LogExpression, read_log_expression

from .paired_input import build_effect_tables, pair_observations
from .spatial_input import get_default_key, read_mark_variable

_PAIR_COLUMNS = [("ligand", "receptor"), ("source_genesymbol", "target_genesymbol"), ("source", "target")]
_SUBUNIT_SEPARATOR = "_"


@dataclass(frozen=True)
class _Proteins:
    """The ligands and receptors of which one modality has every subunit."""

    names: pd.Index  # as in the table of pairs
    labels: Array  # as in the data
    values: sparse.csr_array  # (n_obs, n_proteins) log expression
    log_library_sizes: Array


@public_function
def rank_ligand_receptors(
    data: Data,
    key: str,
    *,
    pairs: str | pd.DataFrame = "consensus",
    n_neighbors: int | None = None,
    min_fraction: float = 0.02,
    sample_key: str | None = None,
    spatial_key: str = "spatial",
    mod: str | None = None,
    other_mod: str | None = None,
    layer: str | None = None,
    input_scale: InputScale = "auto",
    mask_obs: Mask = None,
    gene_symbols: str | None = None,
    key_added: str | None = None,
    copy: bool = False,
    n_jobs: int | None = None,
) -> "Data | None":
    """Rank ligand-receptor pairs by their co-expression where a component's weight is high.

    A pair's score in a spot is the geometric mean of the log-normalised expression of its ligand and its receptor; a
    complex has that of its lowest subunit. The effect is the correlation of score and weight within a sample, given
    the library sizes, averaged over samples. It is tested as in :func:`~cytostate.tl.score_colocalization`.

    Parameters
    ----------
    key
        A component result, or a column of `.obs` with labels or floats.
    pairs
        A resource of LIANA's collection, such as `"consensus"` or `"cellphonedb"`, which is downloaded once and
        matched to mouse genes through orthologs. Or a table with the columns `ligand` and `receptor`, in which ``_``
        joins the subunits of a complex; its names are matched ignoring case, and to the orthologs that
        :func:`~cytostate.pp.annotate_genes` adds.
    n_neighbors
        With 0, both partners are read in the same spot. Otherwise one is averaged over this many nearest other
        observations, as single cells need. The default is 0, or 10 if the modalities hold mostly different
        observations.
    min_fraction
        A pair is tested in the samples where at least this fraction of the observations, and 10, have a score above 0.
    other_mod
        The modality on the other side, such as the host of a xenograft. By default signalling is within `mod`.
    mask_obs
        The observations of `mod` to use: a boolean array, or the name of a boolean column of `.obs`.
    key_added
        The name under which to store the result. By default ``"<key>_ligand_receptors"``.

    Returns
    -------
    `None`, or a changed copy. It sets in the modality `mod`:

    `.uns[key_added]["table"]`
        A row per `component`, `ligand`, `receptor` and `direction`, by descending `effect`, with the one-sided
        `pvalue`, `fdr` and `n_samples`. `direction` runs from the ligand's modality to the receptor's, as in
        "human -> mouse". In one modality it is "within" a spot, or "outgoing" to or "incoming" from the neighbours.
    `.uns[key_added]["samples"]`
        The `effect`, `pvalue` and `n_effective` of each in each `sample`.

    Examples
    --------
    >>> import cytostate as cs, pandas as pd
    >>> cells = cs.datasets.pbmc()
    >>> cells.obsm["spatial"] = cells.obsm["X_umap"]
    >>> pairs = pd.DataFrame({"ligand": ["LGALS1", "LTB"], "receptor": ["CD69", "CD79A_CD79B"]})
    >>> cs.tl.rank_ligand_receptors(cells, "cell_type", pairs=pairs)
    >>> cells.uns["cell_type_ligand_receptors"]["table"].loc[0, ["component", "ligand"]].tolist()
    ['CD19+ B', 'LTB']
    """
    params = serialize_params(locals())
    if not 0 <= min_fraction <= 1:
        raise InputError(f"min_fraction must be between 0 and 1; got {min_fraction!r}.")
    container, executor = Container(data, mod), ThreadExecutor(n_jobs)
    other = container if other_mod in (None, container.mod) else Container(data, other_mod)
    variable = read_mark_variable(container, key, container.get_obs_mask(mask_obs), allow_numeric=True)
    key_added = get_default_key(key, "ligand_receptors") if key_added is None else key_added
    writer = Writer(container, key_added, "rank_ligand_receptors", copy=copy, parents=variable.parents)
    pair_table = _read_pairs(pairs)

    def read_proteins(side: Container) -> _Proteins:
        identifiers = side.get_gene_identifiers(gene_symbols)
        if isinstance(pairs, str):
            annotations = annotate_identifiers(identifiers, None)[["human_ortholog", ALIAS_COLUMN]]
            identifiers = identifiers.assign(**annotations)
        options: dict[str, Any] = dict.fromkeys(["mask_obs", "mask_var", "gene_symbols"])
        expression = read_log_expression(
            side, layer=layer, use_raw=False, input_scale=input_scale, n_jobs=n_jobs, **options
        )
        return _match_proteins(pd.unique(pair_table.to_numpy().ravel()), identifiers, expression)

    source = read_proteins(container)
    target = source if other is container else read_proteins(other)
    # An observation without counts of a species says nothing about that species' genes.
    masks = variable.mask & (source.log_library_sizes > 0), target.log_library_sizes > 0
    if not (masks[0].any() and masks[1].any()):
        raise InputError("The selected observations have no counts. Check layer and mask_obs.")
    pairing = pair_observations((container, other), masks, n_neighbors, sample_key, spatial_key, executor)
    if other is not container:
        directions = [f"{container.mod} -> {other.mod}", f"{other.mod} -> {container.mod}"]
    else:
        directions = ["outgoing", "incoming"] if pairing.n_neighbors else ["within"]
    labels, source_columns, target_columns = _list_directed_pairs(pair_table, source, target, directions)
    select_source, select_target = (sparse.eye_array(len(m), dtype=np.float32, format="csr")[m] for m in masks)
    partners = (
        PartnerExpression(select_source, source.values, source_columns, source.log_library_sizes),
        PartnerExpression(pairing.averaging @ select_target, target.values, target_columns, target.log_library_sizes),
    )
    weights, samples = variable.to_array()[masks[0][variable.mask]], dict(pairing.iter_samples())
    results = [
        correlate_pair_scores(pairing.coordinates.points, rows, weights, partners, min_fraction, executor)
        for rows in samples.values()
    ]
    labels = pd.DataFrame({"component": variable.names}).merge(labels, how="cross")
    tables = build_effect_tables(labels, list(samples), results, "greater")
    return writer.write(
        Fields(uns=tables | {"input": pairing.coordinates.origin, "n_neighbors": pairing.n_neighbors}), params
    )


def _read_pairs(pairs: str | pd.DataFrame) -> pd.DataFrame:
    """Return the distinct pairs, in the columns `ligand` and `receptor`."""
    if isinstance(pairs, str):
        collection = pd.read_csv(fetch_resource("omni_resource.csv"))
        if pairs not in set(collection["resource"]):
            raise make_key_error(
                pairs, "the resources", collection["resource"], "Pass pairs of your own as a DataFrame."
            )
        pairs = collection[collection["resource"] == pairs]
    for columns in _PAIR_COLUMNS if isinstance(pairs, pd.DataFrame) else ():
        if set(columns) <= set(pairs.columns):
            return pairs[list(columns)].dropna().astype(str).drop_duplicates().set_axis(_PAIR_COLUMNS[0], axis=1)
    raise InputTypeError("pairs must be a resource's name, or a DataFrame with the columns 'ligand' and 'receptor'.")


def _match_proteins(names: Array, identifiers: pd.DataFrame, expression: LogExpression) -> _Proteins:
    is_gene = np.isin(np.arange(len(names)), find_gene_pairs(names, identifiers)["query"])  # "_" may be in its name
    subunits = pd.Series(names, names).str.strip()
    subunits = subunits.where(is_gene, subunits.str.split(_SUBUNIT_SEPARATOR)).explode()
    matches = find_gene_pairs(subunits, identifiers)
    # Of several orthologs, such as Ins1 and Ins2, the most expressed one represents the subunit.
    totals = compute_column_moments(expression.matrix.rows).total[matches["available"]]
    best = matches.assign(total=totals).sort_values("total").groupby("query")["available"].last()
    genes = best.reindex(range(len(subunits)), fill_value=-1).set_axis(subunits.index)
    genes = genes[genes.groupby(level=0).transform("min") >= 0]
    if genes.empty:
        raise InputError(f"No ligand or receptor ({format_items(names, 4)}) is among the genes. {MATCHING_HINT}")
    columns, local_indices = np.unique(genes, return_inverse=True)
    proteins = {name: part.to_numpy() for name, part in pd.Series(local_indices, genes.index).groupby(level=0)}
    gene_labels = get_display_names(identifiers)[columns]
    labels = np.array([_SUBUNIT_SEPARATOR.join(gene_labels[part]) for part in proteins.values()], dtype=object)
    values = sparse.csr_array(take_columns(expression.rows, columns).collect())
    values = compute_complex_expression(values, list(proteins.values()))
    return _Proteins(pd.Index(proteins), labels, values, np.log1p(expression.compute_library_sizes()))


def _list_directed_pairs(
    pairs: pd.DataFrame, source: _Proteins, target: _Proteins, directions: list[str]
) -> tuple[pd.DataFrame, Array, Array]:
    """Return the labels of the measured pairs, and the column of each pair's protein in `source` and in `target`."""
    tables = []
    for direction, (source_role, target_role) in zip(
        directions, [_PAIR_COLUMNS[0], _PAIR_COLUMNS[0][::-1]], strict=False
    ):
        table = pd.DataFrame(
            {
                "source": source.names.get_indexer(pairs[source_role]),
                "target": target.names.get_indexer(pairs[target_role]),
            }
        ).query("source >= 0 and target >= 0")
        labels = {source_role: source.labels[table["source"]], target_role: target.labels[table["target"]]}
        tables.append(table.assign(**labels, direction=direction))
    table = pd.concat(tables).drop_duplicates(["ligand", "receptor", "direction"])
    if table.empty:
        raise InputError(f"None of the {len(pairs):,} pairs has both partners among the genes. {MATCHING_HINT}")
    return table[["ligand", "receptor", "direction"]], table["source"].to_numpy(), table["target"].to_numpy()
