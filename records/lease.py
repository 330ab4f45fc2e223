"""A lease that gives one job at a time write access to a mirror.

Object stores have no locks, but a listing shows every completed write. A job therefore writes a
claim with the next sequence number, and then lists the claims. If two jobs do so concurrently, at
least one sees the other's claim and backs off. The holder rewrites its claim as a heartbeat. Clocks
of different machines are never compared.
"""

import contextlib
import random
import socket
import threading
import time
import uuid
from collections.abc import Callable
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from tiltyard.configs.errors import InputError, RunError
from tiltyard.records.store import Store

CLAIMS_DIRECTORY = ".writers"
HEARTBEATS_PER_LEASE = 10


class Claim(BaseModel, serialize_by_alias=True, validate_by_name=True):
    """Aliases are the stored keys. Others are ignored, so a newer release's claim is respected."""

    host: Annotated[str, Field(alias="host")] = "another machine"
    duration_seconds: Annotated[float, Field(alias="seconds")]
    """How long the claim is valid after its last heartbeat. 0 means that it was released."""
    heartbeat_count: Annotated[int, Field(alias="beat")] = 0


class Lease:
    def __init__(
        self, store: Store, duration_seconds: float, print_message: Callable[[str], None]
    ) -> None:
        """Acquire the lease once any earlier claim expires. Raise `InputError` if it is renewed."""
        self._store, self._claim = (
            store,
            Claim(host=socket.gethostname(), duration_seconds=duration_seconds),
        )
        self._is_lost = False
        self._renewal_lock, self._stop_event = threading.Lock(), threading.Event()
        while not self._try_acquire(print_message):
            time.sleep(random.random())
        self._thread = threading.Thread(target=self._send_heartbeats, name="lease", daemon=True)
        self._thread.start()

    def raise_if_lost(self) -> None:
        if self._is_lost:
            raise RunError(
                f"Another job has taken over {self._store.uri}, because this job sent no heartbeat "
                f"for {self._claim.duration_seconds:g} s. This job stops. Let the other job finish."
            )

    def ensure_valid(self) -> None:
        """Renew the lease unless half of its duration remains. Raise `RunError` if it is lost."""
        while time.monotonic() - self._renewal_time > self._claim.duration_seconds / 2:
            self._renew_claim()
        self.raise_if_lost()

    def release(self) -> None:
        self._stop_event.set()
        self._thread.join()
        self._claim.duration_seconds = 0
        with contextlib.suppress(OSError, RunError):  # The claim then expires instead.
            self._renew_claim()

    def _try_acquire(self, print_message: Callable[[str], None]) -> bool:
        """Write a claim. Return whether it won the lease; otherwise it is deleted again."""
        earlier_names = self._store.list_files(CLAIMS_DIRECTORY)
        # A job that crashed while backing off may have left a claim with the holder's number.
        sequence_number = max(map(_parse_sequence_number, earlier_names), default=0) + 1
        expired_claims = {
            name: self._wait_for_expiry(name, print_message)
            for name in earlier_names
            if _parse_sequence_number(name) == sequence_number - 1
        }
        self._claim_name, self._renewal_time = (
            f"{CLAIMS_DIRECTORY}/{sequence_number:08d}-{uuid.uuid4().hex}",
            time.monotonic(),
        )
        self._store.write(self._claim_name, self._claim.model_dump_json().encode())
        other_names = self._store.list_files(CLAIMS_DIRECTORY) - {self._claim_name}
        is_renewed = any(self._read_claim(name) != claim for name, claim in expired_claims.items())
        if is_renewed or other_names - earlier_names:
            self._store.delete(self._claim_name)
            return False
        for name in other_names:
            self._store.delete(name)
        return True

    def _wait_for_expiry(self, name: str, print_message: Callable[[str], None]) -> Claim:
        """Return the claim `name` once it expires. Raise `InputError` if it is renewed first."""
        initial, start_time = self._read_claim(name), time.monotonic()
        if initial.duration_seconds:
            print_message(
                f"Waiting up to {initial.duration_seconds:g} s for a heartbeat from {initial.host}."
            )
        while (claim := self._read_claim(name)).duration_seconds:
            if claim.heartbeat_count != initial.heartbeat_count:
                raise InputError(
                    f"A job on {claim.host} is writing to {self._store.uri}. Stop that job, or set "
                    "another mirror."
                )
            if time.monotonic() - start_time > claim.duration_seconds:
                break
            time.sleep(min(1, claim.duration_seconds / HEARTBEATS_PER_LEASE))
        return claim

    def _read_claim(self, name: str) -> Claim:
        try:
            return Claim.model_validate_json(self._store.read(name))
        except FileNotFoundError:  # Its writer has backed off.
            return Claim(duration_seconds=0)
        except ValidationError:  # On a local file system, a reader can see a partial write.
            return Claim(duration_seconds=self._claim.duration_seconds, heartbeat_count=-1)

    def _renew_claim(self) -> None:
        with self._renewal_lock:
            self.raise_if_lost()
            start_time = time.monotonic()
            self._claim.heartbeat_count += 1
            self._store.write(self._claim_name, self._claim.model_dump_json().encode())
            names = self._store.list_files(CLAIMS_DIRECTORY)
            if max(map(_parse_sequence_number, names)) > _parse_sequence_number(self._claim_name):
                self._is_lost = True
                self._store.delete(self._claim_name)
            self.raise_if_lost()
            self._renewal_time = start_time

    def _send_heartbeats(self) -> None:
        while not self._stop_event.wait(self._claim.duration_seconds / HEARTBEATS_PER_LEASE):
            with contextlib.suppress(OSError, RunError):  # `Mirror` reports both errors.
                self._renew_claim()


def _parse_sequence_number(claim_name: str) -> int:
    return int(claim_name.removeprefix(f"{CLAIMS_DIRECTORY}/").partition("-")[0])
