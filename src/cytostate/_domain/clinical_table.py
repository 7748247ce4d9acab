"""Alignment of a clinical table with the samples of an object."""

import pandas as pd

from cytostate._errors import InputError, InputTypeError
from cytostate._messages import format_items, logger, warn_user


def align_clinical_table(clinical: pd.DataFrame, names: pd.Index, sample_key: str | None) -> pd.DataFrame:
    """Return one row of `clinical` for each sample in `names`, matched by the column `sample_key` or else the index.

    Identifiers are compared as text, unless the table's were read as numbers.
    """
    if not isinstance(clinical, pd.DataFrame):
        raise InputTypeError("clinical must be a DataFrame with a row for each sample.")
    table = clinical.set_index(sample_key) if sample_key in clinical.columns else clinical
    table = table[table.index.notna()]
    table_ids = pd.Index(table.index.tolist())
    if table_ids.dtype.kind in "iuf":
        sample_ids = pd.Index(pd.to_numeric(names.to_numpy(dtype=object), errors="coerce"))
        distinct = ~names.duplicated() & sample_ids.isin(table_ids)
        if len(ambiguous := names[distinct][sample_ids[distinct].duplicated(keep=False)]):
            raise InputError(
                f"The identifiers in clinical are numbers, which cannot distinguish the samples "
                f"{format_items(ambiguous)}. Read them as text, as with pd.read_csv(..., dtype=str)."
            )
    else:
        sample_ids, table_ids = (pd.Index([str(name).strip() for name in ids]) for ids in (names, table_ids))
    table = table.set_axis(table_ids)[table_ids.isin(sample_ids)]
    if len(table) == 0:
        raise InputError(
            f"0 of {len(names):,} samples are in the clinical table. In the data: {format_items(names, 3)}. "
            f"In the table: {format_items(table_ids, 3)}. Set the table's index to the sample names."
        )
    table = table[~table.reset_index(names="_id").duplicated().to_numpy()]
    if not table.index.is_unique:
        repeated = format_items(table.index[table.index.duplicated()].unique())
        raise InputError(f"The clinical table has differing rows for {repeated}. Keep one row for each.")
    if len(unmatched := names[~sample_ids.isin(table.index)]):
        warn_user(
            f"Only {len(table):,} of {len(names):,} samples are in the clinical table. "
            f"Missing: {format_items(unmatched)}."
        )
    logger.info("%d samples are in the clinical table.", len(table))
    return table.reindex(sample_ids).set_axis(names)
