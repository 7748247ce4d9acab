"""Spatial statistics of 2-D point patterns: k-nearest-neighbour correlation, its decay, and pair counts."""
