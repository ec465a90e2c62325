"""Measure how few pixels, changed by how little, make an image classifier wrong."""

import lazy_loader

__version__ = "0.11.0"

# The public names are listed in __init__.pyi. They load on first use, so `--help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
