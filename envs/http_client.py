"""Helpers for clients of a user's server: API keys, and responses that are safe to record."""

import os

import aiohttp

MAX_RESPONSE_BYTES = 16 << 20
# These responses often quote a fragment of the key, which `redact_api_key` cannot match.
AUTH_ERROR_STATUSES = (401, 403)


def read_api_key(variable_name: str | None, config_key: str, error_type: type[Exception]) -> str:
    """Return the environment variable `variable_name`, or "" if `variable_name` is None.

    If the variable is unset or empty, raise an `error_type` that names `config_key`.
    """
    api_key = os.environ.get(variable_name, "").strip() if variable_name else ""
    if variable_name and not api_key:
        # The message omits `variable_name`, because the user may have written the key there.
        raise error_type(
            f"The environment variable that {config_key} names is not set. Set it to the server's "
            "key, on every node."
        )
    return api_key


def redact_api_key(text: str, api_key: str) -> str:
    return text.replace(api_key, "<key>") if api_key else text


async def read_body(response: aiohttp.ClientResponse) -> bytes | None:
    """Return the body of `response`, or None if it exceeds `MAX_RESPONSE_BYTES`."""
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > MAX_RESPONSE_BYTES:
            return None
    return bytes(body)
