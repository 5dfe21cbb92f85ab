import collections
import threading
from unittest import mock

import jax
import pytest

from jaxdag.engine import devices
from jaxdag.engine.devices import Workers, choose_workers


@pytest.mark.parametrize(("device_count", "thread_count"), [(2, 4), (3, 6), (3, 4)])
def test_no_device_exceeds_its_thread_budget(monkeypatch, device_count, thread_count):
    fake_devices = tuple(mock.Mock(platform="gpu") for _ in range(device_count))
    current = threading.local()
    monkeypatch.setattr(
        jax, "default_device", lambda device: setattr(current, "device", device) or mock.MagicMock()
    )
    all_started = threading.Barrier(thread_count)

    def get_assignment(index):
        if index < thread_count:
            all_started.wait(60)
        return threading.get_ident(), current.device

    assignments = set(Workers(fake_devices, thread_count).map(get_assignment, range(101)))
    thread_counts = collections.Counter(device for _, device in assignments)
    assert len(assignments) == thread_count and len(thread_counts) == device_count
    assert max(thread_counts.values()) == 2


def test_the_default_thread_count_respects_a_cpu_quota(monkeypatch):
    context = "joblib.externals.loky.backend.context"
    monkeypatch.setattr(f"{context}._cpu_count_cgroup", lambda cpu_count: 1)
    assert devices.count_cores() == choose_workers("cpu").threads == 1
