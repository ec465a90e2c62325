"""Loading ONNX, TorchScript and torch.export files."""
