"""How kernels are compiled, cached and run on threads, and the vector types that they use."""
