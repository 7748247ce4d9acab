"""Gene-level statistics and signature scores."""
