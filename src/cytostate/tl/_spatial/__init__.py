"""Spatial statistics and spot deconvolution."""
