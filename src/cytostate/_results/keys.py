"""Names of the fields that results store outside `.uns`. They are part of the stored format."""

import re
from collections.abc import Iterable

RUN_ID_KEY = "cytostate_run_id"  # in .obs; see `provenance`
CHECKSUMS_KEY = "cytostate_checksums"  # in .obsm


def get_weights_key(key: str) -> str:
    """Return the `.obsm` key of a result's weights or coordinates."""
    return f"X_{key}"


def get_score_key(key: str) -> str:
    """Return the `.varm` key of the scores that rank a result's genes."""
    return f"{key}_score"


def get_error_key(key: str) -> str:
    """Return the `.obs` column of a projection's reconstruction errors."""
    return f"{key}_error"


def get_fit_id_key(key: str) -> str:
    """Return the `.obs` column that holds the hash of a result's model."""
    return f"{key}_fit_id"


def is_id_key(name: object) -> bool:
    """Return whether an `.obs` column is named like a fit id, or like the run id that version 0.1 wrote per result."""
    return isinstance(name, str) and name.endswith(("_fit_id", "_run_id"))


def get_unusable_key(layer: str) -> str:
    """Return the layer that flags normalised values that failed QC or belong to a lost cell."""
    return f"{layer}_unusable"


def get_unimodal_markers_key(layer: str) -> str:
    """Return the `.obs` column that lists the unimodal markers of each cell's batch."""
    return f"{layer}_undecided"


def get_weight_column_key(key: str, name: str) -> str:
    """Return the `.obs` column that `tl.to_obs` writes for the component `name`."""
    return make_column_keys([f"{key}_{name}"])[0]


def make_column_keys(names: Iterable[str]) -> list[str]:
    """Convert `names` to column names that SpatialData accepts: letters, digits and `_.-`, unique ignoring case."""
    keys: dict[str, str] = {}
    for name in names:
        key = stem = re.sub(r"[^\w.-]+", "_", name.replace("+", "pos")).lstrip("_.").rstrip("_") or "column"
        count = 1
        while key.lower() in keys:
            key = f"{stem}_{(count := count + 1)}"
        keys[key.lower()] = key
    return list(keys.values())


def get_theta_key(key: str) -> str:
    """Return the `.obsm` key of a topic model's topic proportions."""
    return f"{key}_theta"


def get_batch_factors_key(key: str) -> str:
    """Return the `.varm` key of a topic model's gene x batch factors."""
    return f"{key}_batch_factors"


def get_means_key(key: str) -> str:
    """Return the `.var` or `.obs` column of the geometric means of a CLR transform."""
    return f"{key}_geometric_mean"
