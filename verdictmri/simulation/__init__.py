"""Priors, training signals and phantoms."""
