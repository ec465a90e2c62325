import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

# Some tests import onnxruntime themselves, which would otherwise send usage data.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_collection_finish():
    # Or every full collection walks all that torch and the other libraries have imported.
    gc.freeze()


@pytest.fixture(autouse=True)
def _isolated(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    torch.manual_seed(0)
