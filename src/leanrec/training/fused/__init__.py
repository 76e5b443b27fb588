"""Training steps that run in kernels, outside autograd."""
