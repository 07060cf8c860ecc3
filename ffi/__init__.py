"""The attrs nodes, as TVM FFI objects, and the reflection registry."""

from .attrs import TCGen05InstrDescriptorAttrs, TCGen05InstrDescriptorBlockScaledAttrs, TensorMapEncodeTiledAttr

__all__ = ["TCGen05InstrDescriptorAttrs", "TCGen05InstrDescriptorBlockScaledAttrs", "TensorMapEncodeTiledAttr"]
