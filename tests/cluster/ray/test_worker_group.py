"""Which versions `RayWorkerGroup` keeps, with a fake worker. No test here starts Ray."""

import asyncio
from types import SimpleNamespace

from tiltyard.cluster.metrics import Utilization
from tiltyard.cluster.ray import worker_group
from tiltyard.cluster.ray.worker_group import RayWorkerGroup


class FakeWorker:
    def __init__(self):
        self.calls, self.utilization = [], Utilization()

    def call(self, method, *arguments):
        self.calls.append((method.__name__, arguments[0]))
        return asyncio.ensure_future(asyncio.sleep(0))

    async def wait_unless_failed(self, awaitable):
        return await awaitable


def test_a_version_is_loaded_on_first_use_and_freed_unless_retained(monkeypatch):
    monkeypatch.setattr(worker_group, "put_argument", lambda value: value)
    worker = FakeWorker()
    workers = SimpleNamespace(
        ready_actors=[worker],
        wait_for_least_busy=lambda _: asyncio.sleep(0, worker),
        notify_waiters=lambda: None,
    )
    group = RayWorkerGroup(workers, {})

    async def main():
        for version in range(4):
            group.publish_weights(version, {})
        for version in (1, 2, 1):
            await group.compute_exploitability("default", version)
        group.retain_versions({2, 3})

    asyncio.run(main())
    weight_calls = [call for call in worker.calls if call[0].endswith("_weights")]
    assert weight_calls == [("load_weights", 1), ("load_weights", 2), ("unload_weights", 1)]
    assert group._weights.keys() == {2, 3}
