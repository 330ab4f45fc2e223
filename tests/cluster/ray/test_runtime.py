"""How `connect_to_ray` converts an actor's errors. No test here starts Ray."""

import pytest
import ray
from ray.exceptions import RayTaskError

from tiltyard import InputError, RunError
from tiltyard.cluster.ray.runtime import connect_to_ray


@pytest.mark.parametrize(
    ("cause", "expected_type", "message"),
    [
        (RunError("The server is down."), RunError, r"^The server is down\.$"),
        (InputError("The key is unknown."), InputError, r"^The key is unknown\.$"),
        (KeyError("seat"), RunError, r"(?s)^The learner or a worker failed:.*Remote traceback"),
    ],
)
def test_an_actors_error_keeps_its_message_or_its_traceback(
    monkeypatch, cause, expected_type, message
):
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    with pytest.raises(expected_type, match=message), connect_to_ray():
        raise RayTaskError("start", "Remote traceback", cause).as_instanceof_cause()
