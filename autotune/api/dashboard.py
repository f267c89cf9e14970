"""Serve the Optuna dashboard on this machine alone."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import optuna_dashboard
from optuna.storages import BaseStorage

from autotune.errors import InvalidInput
from autotune.reports.dashboard import as_shown, importances
from autotune.specs.inputs.files import AnyPath
from autotune.specs.inputs.values import integer
from autotune.tuning.storage import studies
from autotune.tuning.storage.base import STUDIES_FOLDER
from autotune.tuning.storage.journal import journals, open_storage

_HOST = "127.0.0.1"  # the dashboard has no login
_IMPORTANCES = re.compile(r"/api/studies/(\d+)/param_importances/?")


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        pass


def _for_reading(dashboard: WSGIApplication) -> WSGIApplication:
    """Refuses every request that writes, except a note, which Optuna keeps apart from the results.

    The dashboard can rename and delete studies, end trials and overwrite their attributes. Its
    rename copies the trials as we show them, which is without their samples, and drops the rest.
    """

    def application(request: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        method = request["REQUEST_METHOD"]
        if method in ("GET", "HEAD") or (
            method == "PUT" and request["PATH_INFO"].endswith("/note")
        ):
            return dashboard(request, respond)
        # A body that is left unread would reset the connection before the reason arrives.
        request["wsgi.input"].read(min(int(request.get("CONTENT_LENGTH") or 0), 2**20))
        respond("403 Forbidden", [("Content-Type", "application/json")])
        reason = "autotune's dashboard shows studies and keeps notes. It changes nothing else."
        return [json.dumps({"reason": reason}).encode()]

    return application


def _with_our_importances(dashboard: WSGIApplication, storage: BaseStorage) -> WSGIApplication:
    def application(request: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        shares = None
        if asked := _IMPORTANCES.fullmatch(request["PATH_INFO"]):
            with suppress(KeyError):  # the dashboard says that there is no such study
                shares = importances(storage, int(asked[1]))
        if shares is None:
            return dashboard(request, respond)
        respond("200 OK", [("Content-Type", "application/json")])
        bars = [{"name": name, "importance": share} for name, share in shares.items()]
        return [json.dumps({"param_importances": [bars]}).encode()]

    return application


def open_dashboard(
    study: AnyPath | None, storage: AnyPath | None, port: Any
) -> tuple[WSGIServer, str]:
    """A server that is ready for `serve_forever`, and the address of the study's page."""
    port = integer("port", port, low=0, high=65535)
    if study is None and storage is not None:
        opened, page = open_storage(storage, create=False), ""
    else:
        place = studies.find(study or _latest_journal(), storage)
        opened = place.storage
        page = f"/studies/{opened.optuna.get_study_id_from_name(place.name)}"
    dashboard = optuna_dashboard.wsgi(as_shown(opened.optuna))
    application = _for_reading(_with_our_importances(dashboard, opened.optuna))
    try:
        server = make_server(_HOST, port, application, _Server, _QuietHandler)
    except OSError as error:
        raise InvalidInput(
            f"Cannot listen on port {port}: {error.strerror}. --port 0 picks a free one."
        ) from None
    return server, f"http://{_HOST}:{server.server_port}/dashboard{page}"


def _latest_journal() -> AnyPath:
    if not (found := journals()):
        raise InvalidInput(f"There is no study in {STUDIES_FOLDER}. Name one, or give --storage.")
    return found[-1]
