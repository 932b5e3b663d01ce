"""ONNX graphs for PopRT and PopART. They need the `onnx` package, which PopRT installs."""
