"""Differentiable surrogates for ONNX, TorchScript and exported graphs."""
