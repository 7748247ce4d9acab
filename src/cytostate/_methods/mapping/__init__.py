"""Spot deconvolution: spatial spots as mixtures of single-cell states, with a platform effect."""
