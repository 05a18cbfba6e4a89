"""Foreground mask, noise level and motion."""
