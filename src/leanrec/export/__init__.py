"""ONNX: writing a model as one graph, and scoring raw rows with such a file."""
