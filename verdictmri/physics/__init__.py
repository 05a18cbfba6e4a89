"""Protocols, signal equations, noise and normalisation. Arrays only."""
