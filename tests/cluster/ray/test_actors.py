import asyncio

import pytest
import torch

from tiltyard import InputError
from tiltyard.cluster.ray.actors import Actor


@pytest.mark.parametrize(
    ("error_class", "expected_class"),
    [(torch.OutOfMemoryError, RuntimeError), (InputError, InputError), (KeyError, KeyError)],
)
def test_no_error_leaves_an_actor_that_needs_torch_to_unpickle(error_class, expected_class):
    async def fail():
        raise error_class("the cause")

    actor = Actor.__new__(Actor)  # The constructor would freeze this process's collector.
    actor.fail = fail
    with pytest.raises(expected_class, match="the cause") as raised:
        asyncio.run(actor.call_method("fail"))
    assert raised.type is expected_class
