import signal
from concurrent.futures import Future

import pytest

from jaxdag.core.interrupts import Terminated, defer_signals, wait_for_result


def test_sigint_is_deferred_until_the_block_exits():
    reached = []
    with pytest.raises(KeyboardInterrupt), defer_signals():
        signal.raise_signal(signal.SIGINT)
        reached.append(True)
    assert reached and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_user_handler_receives_each_sigint_and_is_restored():
    calls, future = [], Future()
    future.set_result(7)
    previous = signal.signal(signal.SIGINT, user_handler := lambda *_: calls.append(True))
    try:
        with defer_signals():
            for count in (1, 2):
                signal.raise_signal(signal.SIGINT)
                assert len(calls) == count - 1
                assert wait_for_result(future) == 7 and len(calls) == count
    finally:
        assert signal.signal(signal.SIGINT, previous) is user_handler


def test_a_tasks_own_timeout_is_raised():
    future = Future()
    future.set_exception(TimeoutError("from the task"))
    with pytest.raises(TimeoutError, match="from the task"):
        wait_for_result(future)


def test_sigterm_is_deferred_and_then_exits_with_status_143():
    steps = []
    with pytest.raises(Terminated) as raised, defer_signals(), defer_signals():
        signal.raise_signal(signal.SIGTERM)
        steps.append("deferred")
        wait_for_result(Future())
        steps.append("continued")
    assert steps == ["deferred"] and raised.value.code == 143
    assert isinstance(raised.value, SystemExit)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
