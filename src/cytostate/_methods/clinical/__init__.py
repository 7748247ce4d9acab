"""Statistics with the sample or patient as the unit."""
