import asyncio
import signal
import threading

import pytest

from tiltyard.orchestrator.supervisor import SignalInterrupt, run_supervised


def test_a_long_wait_logs_its_description(monkeypatch, caplog):
    monkeypatch.setattr("tiltyard.orchestrator.supervisor.SLOW_WAIT_SECONDS", 0.01)

    async def main(supervisor):
        future = asyncio.Future()
        return await supervisor.wait_for(
            future, lambda: future.set_result(7) or "waiting for seven"
        )

    assert run_supervised(main) == 7
    assert "waiting for seven" in caplog.text


def test_a_failure_in_the_background_ends_any_wait():
    async def raise_lookup_error():
        raise LookupError

    async def main(supervisor):
        supervisor.spawn_task(raise_lookup_error())
        await supervisor.wait_for(asyncio.Future())

    with pytest.raises(LookupError):
        run_supervised(main)


def test_a_signal_that_another_thread_receives_stops_the_run():
    async def main(supervisor):
        await asyncio.sleep(0.1)  # By now the main thread waits for this one.
        signal.pthread_kill(threading.get_ident(), signal.SIGTERM)
        await supervisor.wait_for(asyncio.sleep(2))

    with pytest.raises(SignalInterrupt):
        run_supervised(main)
