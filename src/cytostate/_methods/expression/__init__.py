"""Gene-level statistics: differential expression, co-expression and signature scores."""
