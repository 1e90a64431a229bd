"""Exports a PyTorch model for Fulmen: both modes in one .pt2 file, checked against the model itself."""

from .errors import ExportError
from .exporter import export

__all__ = ["ExportError", "export"]
