"""Imputation by graph diffusion (MAGIC)."""
