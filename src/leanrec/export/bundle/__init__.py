"""Bundles: a model and the kernels that score it, as WebAssembly or as a native library.

`programs` lays the model out as the kernels' arguments, and `image` packs their arrays. `kernels`
has the kernels as LLVM code, which `calls` wraps in C functions with those arguments as constants.
So the optimiser drops whatever the model does not use. `targets` compiles and links the result, and
`writer` adds the `files` that go with it.
"""
