"""Input access for AnnData, MuData, backed files and Dask arrays."""
