"""The networks of "Benchmark: Deep Learning Methods for VERDICT MRI in Brain Tumour Microstructure Characterisation".

Each is a `Body` in a file of its own, listed in `recipe.ARCHITECTURES`.
"""
