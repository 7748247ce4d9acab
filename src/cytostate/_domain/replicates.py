"""Checks against pseudoreplication: the rows of a test must be independent samples or patients."""

import re

import numpy as np
import pandas as pd

from cytostate._data.container import Container
from cytostate._errors import InputError
from cytostate._numerics.blocks import Array, as_dense

from .clinical_values import mask_placeholders
from .coordinates import list_sample_columns
from .samples import PATIENT_COLUMN, Samples

_TCGA_BARCODE = re.compile(r"(TCGA[-.]\w\w[-.]\w{4})[-.](\d\d)")
_FIRST_NORMAL_SAMPLE_TYPE = 10
_INSPECTED_ROW_COUNT = 200
_MIN_INSPECTED_GENES = 100
# Of the genes that are detected at all, the fraction that 95% of the rows express. In public data it is at most 0.09
# for single cells and spots, and at least 0.6 for bulk samples.
_MIN_BULK_UBIQUITY = 0.15


def resolve_replicate_key(container: Container, sample_key: str | None) -> str | None:
    """Return `sample_key`. For "auto", return `None` (one sample per observation) unless the data are single cells."""
    if sample_key != "auto":
        return sample_key
    hint = "Pass the column that names samples or patients as sample_key, or sample_key=None if each row is one."
    for name in list_sample_columns(container):
        column = mask_placeholders(container.get_column(name))
        if 1 < column.nunique() < column.count():
            raise InputError(f"By .obs[{name!r}], these {len(column):,} rows are {column.nunique():,} samples. {hint}")
    if _has_single_cell_sparsity(container.adata.X):
        raise InputError(f".X is as sparse as single-cell data, and cells are not independent replicates. {hint}")
    return None


def check_unique_patients(samples: Samples) -> None:
    """Raise `InputError` if barcodes, names or a patient column show that several samples come from one patient."""
    barcodes = samples.container.adata.obs_names[samples.mask].to_series().astype(str).str.extract(_TCGA_BARCODE)
    if barcodes[0].notna().all():
        is_normal = barcodes[1].astype(int).to_numpy() >= _FIRST_NORMAL_SAMPLE_TYPE
        if 0 < is_normal.sum() < len(is_normal):
            raise InputError(
                f"By their TCGA barcodes, {is_normal.sum()} of these {len(is_normal):,} rows are normal tissue, which "
                "repeats patients and their outcomes. Keep the tumours with mask_obs."
            )
    patient_ids = {
        "their TCGA barcodes": barcodes[0].to_numpy(),
        "their names": samples.names.to_numpy()[samples.codes],
    }
    patient_ids |= {f"the column {name!r}": ids for name, ids in _read_patient_columns(samples).items()}
    for evidence, ids in patient_ids.items():
        pairs = pd.DataFrame({"sample": samples.codes, "patient": ids}).dropna().drop_duplicates()
        if pairs["patient"].duplicated().any():
            raise InputError(
                f"By {evidence}, these {pairs['sample'].nunique():,} rows come from {pairs['patient'].nunique():,} "
                "patients, and a patient must count once. Pass the column that names patients as sample_key, "
                "or keep one row of each with mask_obs."
            )


def check_pseudoreplication(samples: Samples, name: str, column: pd.Series) -> None:
    """Raise `InputError` if `column` is constant within patients, and some patients have several samples."""
    for patient_key, ids in _read_patient_columns(samples).items():
        rows = pd.DataFrame({"sample": samples.codes, "patient": ids, "value": column.array[samples.codes]})
        rows = rows.dropna().drop_duplicates()
        by_patient = rows.groupby("patient", observed=True)["value"]
        is_nested = not rows["sample"].duplicated().any()
        if patient_key != name and is_nested and len(rows) > by_patient.ngroups and (by_patient.nunique() == 1).all():
            raise InputError(
                f"{name!r} differs only between patients, and by the column {patient_key!r} these {len(rows):,} rows "
                f"come from {by_patient.ngroups:,}, so they are not replicates. Pass sample_key={patient_key!r}."
            )


def _read_patient_columns(samples: Samples) -> dict[str, Array]:
    """Return the non-boolean columns named like a patient identifier, with one value per selected observation."""
    container = samples.container
    columns = [
        (container.get_column(name), samples.mask)
        for name in container.list_column_names()
        if PATIENT_COLUMN.fullmatch(str(name))
    ]
    columns += [
        (column, samples.codes) for name, column in samples.clinical.items() if PATIENT_COLUMN.fullmatch(str(name))
    ]
    return {
        str(column.name): mask_placeholders(column).to_numpy()[rows]
        for column, rows in columns
        if not pd.api.types.is_bool_dtype(column)
    }


def _has_single_cell_sparsity(matrix: "Array | None") -> bool:
    if matrix is None or matrix.shape[0] < _INSPECTED_ROW_COUNT:
        return False
    rows = matrix[:_INSPECTED_ROW_COUNT]
    detection_rates = (as_dense(rows.compute() if hasattr(rows, "compute") else rows) != 0).mean(axis=0)
    detection_rates = detection_rates[detection_rates > 0]
    return len(detection_rates) >= _MIN_INSPECTED_GENES and bool(np.mean(detection_rates >= 0.95) < _MIN_BULK_UBIQUITY)
