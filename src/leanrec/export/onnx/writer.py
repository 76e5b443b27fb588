"""Writing a model as an ONNX file."""

import base64
import json
import logging
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import onnxscript.optimizer
import torch

from leanrec.export.metadata import ITEMS, OUTPUTS, SCHEMA, VERSION, sealed
from leanrec.export.onnx.graph import Graph
from leanrec.export.onnx.retriever import RetrieverGraph, add_ranking
from leanrec.host.torch_defaults import usual_defaults
from leanrec.modelfile.contents import ModelFile
from leanrec.storage import container

op: Any = onnxscript.opset18
_OPSET = 18
_IR_VERSION = 8
_FOLDED = 64  # elements. Larger constants are worked out by the runtime, and so stay packed here.


def _shifted(values: Any, bits: Any) -> Any:
    """`>>` with zeros shifted in. Every use here shifts a positive number or masks the result."""
    unsigned = (op.Cast(part, to=onnx.TensorProto.UINT64) for part in (values, bits))
    return op.CastLike(op.BitShift(*unsigned, direction="RIGHT"), values)


def _shifted_by_number(values: Any, bits: int) -> Any:
    return _shifted(values, op.Constant(value_int=bits))


def _remainder(values: Any, divisor: int) -> Any:
    return op.Mod(values, op.Constant(value_int=divisor))


def _quotient(values: Any, divisor: int, rounding_mode: str | None = None) -> Any:
    """Integer division, which PyTorch's own lowering may do in floats. No use here is negative."""
    return op.Div(values, op.Constant(value_int=divisor))


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter remarks on packages and operations that have nothing to do with the model."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def _strip(graph: onnx.GraphProto, inputs: list[str]) -> None:
    """Drop the exporter's notes, which hold paths and outweigh a small model, and shorten names."""
    names = {value.name: name for value, name in zip(graph.input, inputs, strict=True)}
    names |= {graph.output[0].name: "score" + "_" * ("score" in inputs), "": ""}
    mark = next("_" * n for n in range(1, 99) if not any(i.startswith("_" * n) for i in inputs))

    def short(name: str) -> str:
        return names.setdefault(name, f"{mark}{len(names):x}")

    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name = short(value.name)
    for node in graph.node:
        node.input[:] = map(short, list(node.input))
        node.output[:] = map(short, list(node.output))
        node.ClearField("name")
    for part in (graph, *graph.input, *graph.output, *graph.initializer, *graph.node):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    graph.ClearField("value_info")
    for value in (*graph.input, *graph.output):
        for axis, size in enumerate(value.type.tensor_type.shape.dim):
            if not (axis and value.name == graph.output[0].name):
                size.dim_param = f"{value.name}_length" if axis else "batch"


def _as_note(text: str) -> str:
    return base64.b64encode(zlib.compress(text.encode(), 9)).decode()


@usual_defaults()
def to_onnx(model: ModelFile) -> bytes:
    """The file's bytes."""
    schema = model.schema
    free = torch.export.Dim.DYNAMIC
    aten = torch.ops.aten
    columns = tuple(
        torch.zeros(
            (3, 5 + at) if column.role == "list" else (3,),
            dtype=torch.float64 if column.role == "numeric" else torch.int64,
        )
        for at, column in enumerate(schema.columns)
    )
    lowerings: dict[Any, Any] = {
        aten.__rshift__.Scalar: _shifted_by_number,
        aten.__rshift__.Tensor: _shifted,
        aten.bitwise_right_shift.Tensor: _shifted,
        aten.bitwise_right_shift.Tensor_Scalar: _shifted_by_number,
        aten.remainder.Scalar: _remainder,
        aten.floor_divide.default: _quotient,
        aten.div.Tensor_mode: _quotient,
    }
    with _quietly(), torch.no_grad():
        program = torch.onnx.export(
            (RetrieverGraph if model.encoder else Graph)(model).eval(),
            columns,
            dynamic_shapes=(tuple(dict.fromkeys(range(column.dim()), free) for column in columns),),
            opset_version=_OPSET,
            custom_translation_table=lowerings,
            optimize=False,
            verbose=False,
        )
        assert program
        onnxscript.optimizer.optimize(
            program.model, input_size_limit=_FOLDED, output_size_limit=_FOLDED
        )
    proto = program.model_proto
    _strip(proto.graph, schema.names)
    notes = {}
    if model.objective.outputs > 1:
        notes[OUTPUTS] = json.dumps(model.objective.names)
    if model.encoder and model.catalogue:
        add_ranking(proto.graph, *schema.names)
        notes[ITEMS] = _as_note(json.dumps(model.catalogue.ids, separators=(",", ":")))
    proto.ir_version = _IR_VERSION
    proto.producer_name = "leanrec"
    proto.producer_version = ""
    notes[VERSION] = str(container.VERSION)
    notes[SCHEMA] = _as_note(schema.model_dump_json(exclude_none=True))
    onnx.helper.set_model_props(proto, notes)
    return sealed(proto.SerializeToString())
