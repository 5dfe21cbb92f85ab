import signal

import jax
import pytest
from hypothesis import settings

from jaxdag.tracing import cache

jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


# A shell starts background jobs with SIGINT ignored, and the tests' child processes inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def configure_precision(request):
    """Disable x64, as in JAX's default, unless the test is marked `x64`."""
    jax.config.update("jax_enable_x64", request.node.get_closest_marker("x64") is not None)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def compilations(monkeypatch):
    """Record every program that is lowered or loaded from disk, on any thread."""
    events, load_or_compile = [], cache.load_or_compile
    monkeypatch.setattr(
        cache, "load_or_compile", lambda *a: events.append(a) or load_or_compile(*a)
    )

    def record_event(event, seconds, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)
