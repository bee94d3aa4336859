"""Writes a graph as an ONNX model. The package ``onnx`` is needed only once that is asked for."""

from accel_opt.graph.onnx import arithmetic, control, images, indexing, shapes  # noqa: F401  (fill the table of rules)
from accel_opt.graph.onnx.builder import ExportError
from accel_opt.graph.onnx.translation import Port, to_model

__all__ = ["ExportError", "Port", "to_model"]
