"""How many passes each image of a stage has spent, and may still spend."""

import torch
from torch import Tensor


class OutOfPassesError(Exception):
    """Ends an attack that calls the model more often than it told `Search.steps`."""


class Passes:
    """One pass is one image forward, or one backward. Only `cap` waits for the device.

    The images of a stage step together, so all have spent the same in it. Their limits may differ.
    """

    def __init__(self, limit: Tensor, spent_before: Tensor, device: torch.device) -> None:
        self._limit, self._limit_on_device = limit, limit.to(device)
        self._in_other_stages = spent_before
        self._in_this_stage = 0
        self.since_sync = 0

    @property
    def left(self) -> Tensor:
        """Per image: what it can still spend."""
        return self._limit_on_device - self._in_this_stage

    @property
    def least_left(self) -> int:
        """What every image can still spend."""
        return min(self._limit.tolist(), default=self._in_this_stage) - self._in_this_stage

    @property
    def most_left(self) -> int:
        """The most that any image can still spend. Fit the size of a population or a round to this."""
        return max(self._limit.tolist(), default=self._in_this_stage) - self._in_this_stage

    @property
    def spent(self) -> Tensor:
        """Per image: what it has spent, in this stage and in all others."""
        return self.spent_on_cpu.to(self._limit_on_device.device)

    @property
    def progress(self) -> Tensor:
        """Per image: the share of this stage's passes that is spent."""
        return self._in_this_stage / self._limit_on_device

    @property
    def most_progress(self) -> float:
        """No image's `progress` is higher."""
        return self._in_this_stage / max(1, self._in_this_stage + self.least_left)

    def cap(self, most: Tensor) -> Tensor:
        """Shorten this stage.

        Args:
            most: Per image: the most passes that it may spend from here on.

        Returns:
            What each can now spend, on the CPU.
        """
        self._set_limit(torch.minimum(self._limit, self._in_this_stage + most.cpu()))
        return self.left_on_cpu

    # The rest is for `Search`.

    @property
    def left_on_cpu(self) -> Tensor:
        return self._limit - self._in_this_stage

    @property
    def spent_on_cpu(self) -> Tensor:
        return self._in_other_stages + self._in_this_stage

    def charge(self, passes: int) -> None:
        if self.least_left < passes:
            raise OutOfPassesError
        self._in_this_stage += passes
        self.since_sync += passes

    def mark_synced(self) -> None:
        self.since_sync = 0

    def charge_inner_stage(self, passes: Tensor) -> None:
        self._in_other_stages = self._in_other_stages + passes
        self._set_limit(self._limit - passes)

    def _set_limit(self, limit: Tensor) -> None:
        self._limit, self._limit_on_device = limit, limit.to(self._limit_on_device.device)
