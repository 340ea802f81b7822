"""What the recorder does on a GPU before it leaves a launch to the tuner, on a mocked CUDA."""

import os
from unittest import mock

import torch

from tiletune.core.tasks import Origin
from tiletune.tuner.recording import saving


def test_the_recorder_waits_for_the_current_stream_and_for_no_other(monkeypatch):
    monkeypatch.setattr(saving, "gpu_count", lambda: 1)
    with mock.patch.object(torch, "cuda") as cuda:
        cuda.get_device_properties.return_value.uuid = "card"
        assert saving.origin_here() == Origin(os.getpid(), "card")
    assert [call for call in cuda.mock_calls if "synchronize" in call[0]] == [mock.call.current_stream().synchronize()]
