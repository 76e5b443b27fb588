"""Numba primitives for the CPU, each beside the plain PyTorch form that other devices run.

Kernels do not check bounds: whoever calls one has validated its indices.
"""
