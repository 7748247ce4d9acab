"""Tests with the sample as the unit of replication."""
