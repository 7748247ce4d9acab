"""Helpers for tests of the sample-level tools."""

import anndata as ad


def make_obs_data(table):
    return ad.AnnData(obs=table.set_axis(table.index.astype(str)))
