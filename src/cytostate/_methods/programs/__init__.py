"""GMDF: shared and context-specific programs, and the analyses built on them."""
