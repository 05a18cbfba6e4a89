"""Fitters: normalised voxels in, parameter values out."""
