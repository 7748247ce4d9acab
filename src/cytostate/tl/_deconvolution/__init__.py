"""Bulk deconvolution (XDec)."""
