"""Serve the Optuna dashboard on this machine alone."""

from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

import optuna_dashboard

from autotune.errors import InvalidInput
from autotune.reports.dashboard import as_shown
from autotune.specs.inputs.files import AnyPath
from autotune.specs.inputs.values import integer
from autotune.tuning.storage import studies
from autotune.tuning.storage.base import STUDIES_FOLDER
from autotune.tuning.storage.journal import journals, open_storage

_HOST = "127.0.0.1"  # the dashboard has no login, and can delete studies


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        pass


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
    try:
        server = make_server(
            _HOST, port, optuna_dashboard.wsgi(as_shown(opened.optuna)), _Server, _QuietHandler
        )
    except OSError as error:
        raise InvalidInput(
            f"Cannot listen on port {port}: {error.strerror}. --port 0 picks a free one."
        ) from None
    return server, f"http://{_HOST}:{server.server_port}/dashboard{page}"


def _latest_journal() -> AnyPath:
    if not (found := journals()):
        raise InvalidInput(f"There is no study in {STUDIES_FOLDER}. Name one, or give --storage.")
    return found[-1]
