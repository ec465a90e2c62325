"""torch's global switches that trade float32's digits for speed, such as TF32."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Self

import torch

# A switch at "none" shows its parent's value, so parents come first.
_BACKENDS: tuple[Any, ...] = (
    torch.backends,
    *attrgetter("cudnn", "cudnn.conv", "cudnn.rnn", "cuda.matmul")(torch.backends),
    *attrgetter("mkldnn.conv", "mkldnn.rnn", "mkldnn.matmul")(torch.backends),
)


@dataclass(frozen=True)
class Switches:
    """torch keeps an older and a newer set, and raises if it finds that they disagree."""

    cudnn_tf32: bool = False
    matmul: str = "highest"
    by_backend: tuple[str, ...] = ("none",) * len(_BACKENDS)

    @classmethod
    def current(cls) -> Self:
        own = []
        for backend in _BACKENDS:
            own.append(backend.fp32_precision)
            backend.fp32_precision = "none"
        try:
            cudnn_tf32 = torch.backends.cudnn.allow_tf32
        except RuntimeError:  # It disagrees with the newer switches, which are now off.
            cudnn_tf32 = True
        switches = cls(cudnn_tf32, torch.get_float32_matmul_precision(), tuple(own))
        switches.apply()
        return switches

    def apply(self) -> None:
        torch.backends.cudnn.allow_tf32 = self.cudnn_tf32
        torch.set_float32_matmul_precision(self.matmul)
        for backend, precision in zip(_BACKENDS, self.by_backend, strict=True):
            backend.fp32_precision = precision


@contextmanager
def true_float32() -> Iterator[None]:
    """By default CUDA convolves with 10-bit mantissas, and a verdict reached so may not hold elsewhere."""
    before = Switches.current()
    try:
        Switches().apply()
        yield
    finally:
        before.apply()
