"""Serves the pages and their data. It never writes to a run."""

import asyncio
import contextlib
import logging
import signal
import sys
from pathlib import Path
from typing import Any

from aiohttp import web
from pydantic import ValidationError
from pydantic_core import to_json
from rich.console import Console

from tiltyard.analysis.catalog import Catalog
from tiltyard.configs.errors import InputError
from tiltyard.console.output import print_message, sanitize_text
from tiltyard.dashboard.auth import AccessPolicy, add_security_headers
from tiltyard.dashboard.league import build_league_page
from tiltyard.dashboard.routes import LIST_PARAMETERS, ROUTES, QueryParams

ASSETS_DIRECTORY = Path(__file__).with_name("assets")
# The system's MIME table may be wrong, and browsers reject a module with the wrong type.
CONTENT_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}

logger = logging.getLogger(__name__)


def serve_dashboard(location: str, host: str, port: int) -> None:
    """Serve the runs at `location` until the process is interrupted."""
    catalog = Catalog(location)
    # Building the League page indexes every episodes file, so no later request waits for that.
    if catalog.root.is_local and len(names := catalog.list_names()) == 1:
        print_message(Console(stderr=True), f"Reading {names[0]}…")
        with contextlib.suppress(InputError):  # The pages show the error.
            build_league_page(catalog.get_run(names[0]), None)
    asyncio.run(_listen(catalog, AccessPolicy.from_host(host), port))


def create_application(catalog: Catalog, access_policy: AccessPolicy) -> web.Application:
    asset_paths = {
        path.name: path for path in ASSETS_DIRECTORY.iterdir() if path.suffix in CONTENT_TYPES
    }

    async def handle_asset(request: web.Request) -> web.Response:
        if not (path := asset_paths.get(request.match_info["name"] or "index.html")):
            raise web.HTTPNotFound
        return web.Response(
            body=path.read_bytes(), content_type=CONTENT_TYPES[path.suffix], charset="utf-8"
        )

    async def handle_api(request: web.Request) -> web.Response:
        if (route := request.match_info["route"]) not in ROUTES:
            raise web.HTTPNotFound
        parameters = {name: value for name, value in request.query.items() if value}
        list_parameters = {name: request.query.getall(name, []) for name in LIST_PARAMETERS}
        body = await asyncio.to_thread(
            _build_response_body, catalog, route, {**parameters, **list_parameters}
        )
        return web.Response(body=body, content_type="application/json")

    app = web.Application(middlewares=[access_policy.authorize_request])
    app.on_response_prepare.append(add_security_headers)
    app.add_routes([web.get("/api/{route}", handle_api), web.get("/{name:[^/]*}", handle_asset)])
    return app


def _build_response_body(catalog: Catalog, route: str, parameters: dict[str, Any]) -> bytes:
    """Return JSON with either `data` or a `problem`, which the page shows before it retries."""
    try:
        return to_json(
            {"data": ROUTES[route](catalog, QueryParams(**parameters))}, inf_nan_mode="null"
        )
    except ValidationError as error:
        first_error = error.errors()[0]
        problem = (
            f"The address has a wrong value for {first_error['loc'][0]}: {first_error['msg']}."
        )
    except InputError as error:
        problem = str(error)
    except Exception as error:
        logger.debug("A request for %s failed.", route, exc_info=True)
        problem = (
            f"This failed with {error!r}. Check that nothing but Tiltyard wrote the run's files."
        )
    return to_json({"problem": sanitize_text(problem).plain})


async def _listen(catalog: Catalog, access_policy: AccessPolicy, port: int) -> None:
    runner = web.AppRunner(
        create_application(catalog, access_policy), access_log=None, shutdown_timeout=1
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, access_policy.host, port).start()
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"The dashboard cannot listen on {access_policy.host}, port {port}. Name another "
                f"--port, or a --host of this machine. ({error})"
            ) from None
        # A clean exit deletes the copies of a mirror's files.
        with contextlib.suppress(RuntimeError):  # Only the main thread gets signals.
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN:  # `nohup` ignores SIGHUP.
                    asyncio.get_running_loop().add_signal_handler(number, sys.exit, 128 + number)
        print_message(Console(), access_policy.describe_access(runner.addresses[0][1]))
        await asyncio.Event().wait()
    finally:
        await runner.cleanup()
