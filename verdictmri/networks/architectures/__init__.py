"""Each architecture is a `Body`, listed in recipe.py.

All but the IVIM networks are from "Benchmark: Deep Learning Methods for VERDICT MRI in Brain Tumour Microstructure
Characterisation".
"""
