"""Numerical routines that several methods share."""
