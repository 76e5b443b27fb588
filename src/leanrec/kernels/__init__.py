"""Numba primitives for the CPU. They take NumPy arrays, and `ops` wraps them for PyTorch.

Kernels do not check bounds: whoever calls one has validated its indices.
"""
