"""Archetypal analysis: a linear fit, blended with the AAnet autoencoder."""
