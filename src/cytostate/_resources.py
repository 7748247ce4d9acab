"""The CPUs and memory that this process may use, within the limits of its container or SLURM job."""

import os
from pathlib import Path

_CGROUP_ROOT, _CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def count_available_cpus() -> int:
    """Return the number of usable CPUs. joblib accounts for CPU affinity and cgroup quotas."""
    from joblib import cpu_count

    n_cpus = cpu_count()
    return min(n_cpus, _read_slurm_variable("CPUS_PER_TASK") or n_cpus)


def get_available_memory() -> int:
    """Return the bytes that can still be allocated: the free memory, or less under a cgroup or SLURM limit."""
    import psutil

    n_cpus = _read_slurm_variable("CPUS_ON_NODE")
    slurm_megabytes = _read_slurm_variable("MEM_PER_NODE") or _read_slurm_variable("MEM_PER_CPU") * n_cpus
    limits = [limit for limit in (*_read_cgroup_memory_limits(), slurm_megabytes * 2**20) if limit]
    used = psutil.Process().memory_info().rss
    return max(min([psutil.virtual_memory().available, *(limit - used for limit in limits)]), 0)


def _read_slurm_variable(name: str) -> int:
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else 0


def _read_cgroup_memory_limits() -> list[int]:
    """Return the memory limits of this process's cgroup and of its ancestors, for cgroups v1 and v2."""
    limits = []
    for line in _CGROUP_MEMBERSHIP.read_text().splitlines() if _CGROUP_MEMBERSHIP.exists() else []:
        _, controllers, name = line.split(":", 2)
        if controllers in ("", "memory"):
            group, file_name = Path(name.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
            paths = [_CGROUP_ROOT / controllers / directory / file_name for directory in (group, *group.parents)]
            limits += [path.read_text().strip() for path in paths if os.access(path, os.R_OK)]
    return [int(limit) for limit in limits if limit != "max"]
