"""Gene programs: GMDF, meta-programs and fixed loadings."""
