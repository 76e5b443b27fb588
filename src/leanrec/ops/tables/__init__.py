"""The wrappers of `kernels.forward.tables`."""
