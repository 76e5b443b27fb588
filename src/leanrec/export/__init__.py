"""Writing a model as a bundle or as one ONNX graph, and scoring raw rows with such a graph."""

import os

# ONNX Runtime reads this on import. Its telemetry has a thread, for which a forked child would wait
# for ever as it exits.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
