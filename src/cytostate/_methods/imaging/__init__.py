"""Marker gating, lineage calling and the multivariate proliferation index for multiplexed imaging."""
