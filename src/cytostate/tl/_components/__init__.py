"""Tools that accept any component result."""
