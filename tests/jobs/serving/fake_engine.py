"""Stands in for the commands of vLLM, SGLang and TensorRT-LLM, with their reports and errors.

It serves 100 output tokens a second for each tensor rank. FAKE_FAULT makes tp 2 go wrong.
"""

import json
import os
import sys
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

ARGUMENTS = sys.argv[1:]


def option(*names):
    return next(ARGUMENTS[ARGUMENTS.index(name) + 1] for name in names if name in ARGUMENTS)


def load_model():
    tp = int(option("--tensor-parallel-size", "--tp-size", "--tp"))
    if tp == 2 and (fault := os.environ.get("FAKE_FAULT")):
        sys.exit(fault)
    return tp


def serve():
    tp = load_model()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(str(tp).encode())

    HTTPServer((option("--host"), int(option("--port"))), Handler).serve_forever()


def send_traffic():
    connection = HTTPConnection(option("--host"), int(option("--port")))
    connection.request("GET", "/")
    tp = int(connection.getresponse().read())
    report = {
        "completed": int(option("--num-prompts")) - int(os.environ.get("FAKE_DROPPED", 0)),
        "output_throughput": 100.0 * tp,
        "total_token_throughput": 9999.0,
        "mean_ttft_ms": 50.0,
        "mean_tpot_ms": 10.0 / tp,
    }
    if "--output-file" in ARGUMENTS:
        Path(option("--output-file")).write_text(json.dumps(report) + "\n")
    else:
        Path(option("--result-dir"), option("--result-filename")).write_text(json.dumps(report))


def trtllm_throughput():
    assert Path(option("--dataset")).exists() and Path(option("--extra_llm_api_options")).exists()
    tp = load_model()
    report = {
        "performance": {
            "system_output_throughput_tok_s": 100.0 * tp,
            "system_total_throughput_tok_s": 9999.0,
        },
        "streaming_metrics": {"avg_ttft_ms": 50.0, "avg_tpot_ms": 10.0 / tp},
    }
    Path(option("--report_json")).write_text(json.dumps(report))


if ARGUMENTS[0] == "serve":
    serve()
elif "prepare-dataset" in ARGUMENTS:
    Path(option("--output")).touch()
elif "throughput" in ARGUMENTS:
    trtllm_throughput()
else:
    send_traffic()
