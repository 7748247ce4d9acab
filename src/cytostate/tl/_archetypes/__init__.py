"""Public tools for archetypal analysis."""
