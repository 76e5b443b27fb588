"""What a bundle adds to the scoring kernels: reading raw cells, and the calls that it exports.

These are compiled for other machines, by `export.bundle`, and never run in Python. They take
addresses from their caller, allocate nothing, and report a fault by a code.
"""
