"""A client for a frozen player on an OpenAI-compatible server."""

import asyncio
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from tiltyard.configs.errors import InputError
from tiltyard.configs.schema import Config
from tiltyard.envs import http_client
from tiltyard.envs.failures import UnscoredError
from tiltyard.envs.request_types import Reply, Request
from tiltyard.envs.seeds import derive_seed
from tiltyard.rollout.players.openai_format import (
    ServerFailureError,
    build_request_body,
    parse_context_error,
    parse_response,
)

INITIAL_BACKOFF_SECONDS = 1.0
MAX_BACKOFF_SECONDS = 60.0
# The statuses with which a server refuses the content of a request.
REFUSAL_STATUSES = (400, 413, 422, 451)


class RemoteError(Exception):
    """The remote model gave no valid reply, so the episode is dropped."""


class UnscoredRemoteError(RemoteError, UnscoredError):
    """The server or the network failed, which no text in the prompt can cause."""


class _UnavailableError(Exception):
    """A transient failure, after which the request is retried."""

    def __init__(self, cause: str, retry_after: str = "") -> None:
        super().__init__(cause)
        self.retry_after_seconds = float(retry_after) if retry_after.isdecimal() else 0.0


def _get_proxy_url(url: str) -> str | None:
    """Return the environment's proxy for `url`, if any.

    aiohttp's `trust_env` would also find the proxy, but would send the passwords in ~/.netrc.
    """
    url_parts = urlsplit(url)
    return None if proxy_bypass(url_parts.netloc) else getproxies().get(url_parts.scheme)


class OpenAIClient:
    def __init__(self, config: Config, name: str) -> None:
        self._name = name
        self._model_config = config.models[name]
        self._max_tokens = config.rollout.max_tokens
        self._api_key = http_client.read_api_key(
            self._model_config.key_env, f"models.{name}.key_env", InputError
        )
        self._semaphore = asyncio.Semaphore(self._model_config.max_requests)
        self._response_count = 0
        self._outage_error: RemoteError | None = None
        """The error of the last request that used all its attempts while none got a response."""

    async def generate_reply(self, request: Request, temperature: float, seed: int) -> Reply:
        """Return the server's reply to `request`, or raise `PromptTooLong` or `RemoteError`."""
        body = build_request_body(request, self._max_tokens)
        body |= {"model": self._model_config.name, "temperature": temperature}
        previous_outage_error = self._outage_error
        async with self._semaphore:
            # Otherwise each queued request would wait out all its timeouts on a hung server.
            if self._outage_error and self._outage_error is not previous_outage_error:
                raise UnscoredRemoteError(*self._outage_error.args)
            return await self._request_with_retries(request, body, seed)

    async def _request_with_retries(
        self, request: Request, body: dict[str, Any], seed: int
    ) -> Reply:
        max_attempts, backoff_seconds, invalid_reply_count = (
            self._model_config.retries + 1,
            INITIAL_BACKOFF_SECONDS,
            0,
        )
        initial_response_count, is_refusal = self._response_count, False
        for remaining_attempts in reversed(range(max_attempts)):
            # Only an invalid reply changes the seed, so that an outage changes no result.
            seeded_body = (
                body
                | {"seed": derive_seed(seed, invalid_reply_count) % 2**31}
                | self._model_config.request_args
            )
            try:
                response = await self._post_request(request, seeded_body)
            except _UnavailableError as error:
                if not remaining_attempts:
                    failure = self._create_error(
                        f"failed in {max_attempts} attempts, the last with {error}"
                    )
                    if self._response_count == initial_response_count:
                        self._outage_error = failure
                    raise failure from None
                await asyncio.sleep(
                    min(max(backoff_seconds, error.retry_after_seconds), MAX_BACKOFF_SECONDS)
                )
                backoff_seconds *= 2
                continue
            self._response_count += 1
            try:
                return parse_response(request, response)
            except (ValueError, RecursionError) as error:
                invalid_reply_count, invalid_reason = invalid_reply_count + 1, str(error)
                is_refusal |= not isinstance(error, ServerFailureError)
        raise self._create_error(
            f"gave no valid reply in {max_attempts} attempts. The last: {invalid_reason}.",
            is_refusal,
        )

    async def _post_request(self, request: Request, body: dict[str, Any]) -> bytes:
        """Post `body` once, and return the body of a successful response."""
        url = f"{self._model_config.url}/chat/completions"
        headers = {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}
        timeout = aiohttp.ClientTimeout(total=self._model_config.timeout_seconds)
        try:
            async with (
                aiohttp.ClientSession(timeout=timeout, proxy=_get_proxy_url(url)) as session,
                session.post(url, json=body, headers=headers, allow_redirects=False) as response,
            ):
                content = await http_client.read_body(response)
        except TimeoutError:
            raise _UnavailableError(
                f"no reply within timeout_seconds ({timeout.total:g})"
            ) from None
        except aiohttp.ClientHttpProxyError as error:  # Its message has the proxy's password.
            raise _UnavailableError(f"status {error.status} from the proxy") from None
        except aiohttp.ClientError as error:
            raise _UnavailableError(f"{type(error).__name__}: {error}") from None
        if content is None:
            raise self._create_error(f"sent over {http_client.MAX_RESPONSE_BYTES >> 20} MiB.")
        if (status := response.status) == 200:
            return content
        if status in http_client.AUTH_ERROR_STATUSES:
            raise self._create_error(
                f"refused the key (status {status}). Check key_env and its variable."
            )
        text = content.decode(errors="replace")
        if status in (408, 409, 429) or status >= 500:
            raise _UnavailableError(
                f"status {status}: {text}", response.headers.get("Retry-After", "")
            )
        if status in (400, 413) and (context_error := parse_context_error(request, text)):
            raise context_error
        raise self._create_error(
            f"refused the request with status {status}: {text}", status in REFUSAL_STATUSES
        )

    def _create_error(self, description: str, is_refusal: bool = False) -> RemoteError:
        """With `is_refusal`, another seat's text in the prompt can have caused the error."""
        # The message is stored in the run's records.
        description = http_client.redact_api_key(description, self._api_key)
        return (RemoteError if is_refusal else UnscoredRemoteError)(
            f"model:{self._name} at {self._model_config.url} {description:.1000}\n"
            f"Check the server, and [models.{self._name}]."
        )
