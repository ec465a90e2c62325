"""A small run, a model that fails on demand, and a way to compare two runs."""

import os
import signal
from dataclasses import fields
from pathlib import Path

import torch

import fewpixels as fp
from tests import toys

CLEAN = toys.images(12)
BUDGETS = [fp.Budget(1), fp.Budget(3)]
SETTINGS = {"method": ["auto", "saif"], "passes": 12, "shard_size": 2, "threads": 1, "targets": "random"}


def evaluate(out, model=None, **options):
    """On the CPU, where a run repeats exactly."""
    return fp.evaluate(model or Faulty(), CLEAN, BUDGETS, out, **SETTINGS | {"device": "cpu"} | options)


def assert_same(one, two):
    assert (one.path / "summary.json").read_bytes() == (two.path / "summary.json").read_bytes()
    assert one.summary["complete"] and one.figures.weakest.success.count
    for first, second in zip(one.shards(), two.shards(), strict=True):
        for name in (field.name for field in fields(first) if field.name != "notes"):
            assert torch.equal(getattr(first, name), getattr(second, name)), name


class Faulty(torch.nn.Module):
    """While searching near image 7 it takes a file from `orders`, and does what that file's name says."""

    def __init__(self, orders=None):
        super().__init__()
        self.model, self.orders = toys.convnet(), orders and str(orders)
        self.eval()
        # It keeps the search on this module itself, so that the orders are read at each step.
        self.register_forward_pre_hook(_follow_orders)

    def __setstate__(self, state):
        super().__setstate__(state)
        if self.orders:
            (Path(self.orders).parent / f"loaded-by-{os.getpid()}").open("x").close()

    def forward(self, images):
        return self.model(images)


def _follow_orders(module, inputs):
    (images,) = inputs
    if module.orders and images.requires_grad and ((images == CLEAN[7]).flatten(1).sum(1) > 150).any():
        for order in Path(module.orders).iterdir():
            order.unlink()
            if order.stem == "raise":
                raise FloatingPointError("not this image")
            os.kill(os.getpid(), signal.SIGKILL)


def ordering(folder, *names):
    (orders := folder / "orders").mkdir(exist_ok=True)
    for name in names:
        (orders / name).touch()
    return Faulty(orders)
