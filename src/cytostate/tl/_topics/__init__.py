"""Public tools for topic modelling."""
