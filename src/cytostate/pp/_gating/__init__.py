"""Marker gating and normalization."""
