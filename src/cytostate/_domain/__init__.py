"""Assay and study conventions that several public modules share."""
