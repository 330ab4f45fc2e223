"""Access control: a request needs the token, except on loopback from the server's own account."""

import asyncio
import ipaddress
import os
import secrets
import socket
from dataclasses import dataclass, field
from weakref import WeakSet

from aiohttp import web
from aiohttp.typedefs import Handler

from tiltyard.dashboard.socket_owner import find_socket_owner

SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@dataclass(frozen=True)
class AccessPolicy:
    host: str
    token: str
    _owner_transports: WeakSet[asyncio.Transport] = field(default_factory=WeakSet)

    @classmethod
    def from_host(cls, host: str) -> "AccessPolicy":
        return cls(host, secrets.token_urlsafe(24))

    def describe_access(self, port: int) -> str:
        url = self._format_url(port)
        if not _is_loopback(self.host):
            return f"The dashboard is at {url}?token={self.token}"
        return f"The dashboard is at {url}\nAnother account needs {url}?token={self.token}"

    def _format_url(self, port: int) -> str:
        ip_address = _parse_ip_address(self.host)
        host_name = (
            socket.gethostname()
            if not self.host or (ip_address and ip_address.is_unspecified)
            else self.host
        )
        host_name = f"[{host_name}]" if ":" in host_name else host_name
        return f"http://{host_name}:{port}/"

    def is_allowed_host(self, host_name: str) -> bool:
        """Return whether to accept `host_name`. Any other name may be a DNS rebinding attack."""
        if _is_loopback(host_name) or _is_loopback(self.host):
            return _is_loopback(host_name)
        return bool(_parse_ip_address(host_name)) or host_name in (
            self.host.lower(),
            socket.gethostname().lower(),
        )

    @web.middleware
    async def authorize_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            host_name, port = request.url.host or "", request.url.port
        except ValueError:
            host_name, port = "", None
        if not self.is_allowed_host(host_name):
            raise web.HTTPForbidden(
                text="The dashboard does not accept that host name. Open the address that it "
                "printed, or reach it through an SSH tunnel."
            )
        # Cookies ignore ports, and one machine may serve several dashboards.
        cookie_name = f"tiltyard-{port}"
        request_token = request.query.get("token") or request.cookies.get(cookie_name, "")
        if not (request_token.isascii() and secrets.compare_digest(request_token, self.token)):
            if _is_loopback(self.host) and await self._is_from_owner(request.transport):
                return await handler(request)
            raise web.HTTPUnauthorized(
                text="This dashboard needs its token. Open the address that it printed with one."
            )
        if request.path != "/" or "token" not in request.query:
            return await handler(request)
        response = web.Response(status=303, headers={"Location": "./"})
        response.set_cookie(cookie_name, self.token, httponly=True, samesite="Lax")
        return response

    async def _is_from_owner(self, transport: asyncio.Transport | None) -> bool:
        """Return whether the client's socket belongs to this account or to root.

        sshd opens a tunnel's socket as the account that logged in. `kubectl port-forward` opens it
        as root, who can read the run's files anyway.
        """
        if transport and transport not in self._owner_transports:
            client, server = map(transport.get_extra_info, ("peername", "sockname"))
            user_id = client and await asyncio.to_thread(find_socket_owner, client, server)
            if user_id in (os.geteuid(), 0):
                self._owner_transports.add(transport)
        return transport in self._owner_transports


async def add_security_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(SECURITY_HEADERS)


def _parse_ip_address(host_name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host_name)
    except ValueError:
        return None


def _is_loopback(host_name: str) -> bool:
    address = _parse_ip_address(host_name)
    return address.is_loopback if address else host_name.lower() == "localhost"
