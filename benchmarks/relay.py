"""An OpenAI-compatible server whose responses come from a model that is not served over HTTP.

    python benchmarks/relay.py serve DIRECTORY PORT      # use http://127.0.0.1:PORT/v1
    python benchmarks/relay.py next DIRECTORY            # prints the requests that wait
    python benchmarks/relay.py answer DIRECTORY < JSON   # {ID: {"content", "tool_calls"}}

A tool call is {"name": ..., "arguments": {...}}. `next` omits the leading messages that are the
same as in the request printed before, and says how many. Every exchange stays in DIRECTORY.
"""

import itertools
import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

MODEL = {"id": "relay", "max_model_len": 128_000, "supported_parameters": ["tools"]}
MODEL |= {"meta": {"n_params": 10**12}}
NEXT_TIMEOUT_SECONDS = 120
MAX_PRINTED_CHARACTERS = 26_000


def serve_requests(directory, port):
    request_ids = itertools.count(len(list(directory.glob("*.request"))) + 1)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status = 200 if self.path == "/v1/models" else 404
            self.send_body(status, "application/json", json.dumps({"data": [MODEL]}))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            if self.path != "/v1/chat/completions":
                return self.send_body(404, "application/json", "{}")
            response = {"content": ""}
            # A request for one token only warms a local model's cache.
            if body.get("max_tokens") != 1:
                path = directory / f"{next(request_ids):04}.request"
                write_json(path, body)
                while not path.with_suffix(".response").exists():
                    time.sleep(0.1)
                response = json.loads(path.with_suffix(".response").read_text())
            return self.send_body(200, "text/event-stream", format_stream(response))

        def send_body(self, status, content_type, text):
            self.send_response(status)
            self.send_header("content-type", content_type)
            self.end_headers()
            self.wfile.write(text.encode())

    ThreadingHTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()


def format_stream(response):
    calls = [
        {
            "index": index,
            "id": f"call_{time.time_ns()}_{index}",
            "function": {"name": call["name"], "arguments": json.dumps(call["arguments"])},
        }
        for index, call in enumerate(response.get("tool_calls", []))
    ]
    delta = {"content": response.get("content", ""), "tool_calls": calls}
    chunk = {"choices": [{"delta": delta, "finish_reason": "stop"}]}
    return f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"


def print_requests(directory):
    deadline = time.monotonic() + NEXT_TIMEOUT_SECONDS
    while not (paths := find_pending_requests(directory)):
        if (directory / "finished").exists() or time.monotonic() > deadline:
            print("FINISHED" if (directory / "finished").exists() else "No request waits yet.")
            return
        time.sleep(0.2)
    last_path, printed_count = directory / "last-printed", 0
    previous = json.loads(last_path.read_text()) if last_path.exists() else {"messages": []}
    for path in paths:
        request = json.loads(path.read_text())
        text = format_request(path.stem, request, previous)
        if printed_count and printed_count + len(text) > MAX_PRINTED_CHARACTERS:
            break
        print(text)
        previous, printed_count = request, printed_count + len(text)
    write_json(last_path, previous)


def format_request(request_id, request, previous):
    pairs = zip(request["messages"][:-1], previous["messages"], strict=False)
    common_count = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    lines = [f"===== REQUEST {request_id} ({common_count} leading messages as before) ====="]
    for key in ("tools", "response_format"):
        if key in request:
            unchanged = request[key] == previous.get(key)
            lines.append(f"[{key}] {'as before' if unchanged else json.dumps(request[key])}")
    for message in request["messages"][common_count:]:
        lines += [f"[{message['role']}]", message.get("content") or ""]
        lines += [json.dumps(call["function"]) for call in message.get("tool_calls", [])]
    return "\n".join(lines)


def find_pending_requests(directory):
    paths = sorted(directory.glob("*.request"))
    return [path for path in paths if not path.with_suffix(".response").exists()]


def store_responses(directory):
    for request_id, response in json.load(sys.stdin).items():
        # For a model that is asked to answer in JSON.
        if not isinstance(response.get("content", ""), str):
            response["content"] = json.dumps(response["content"], ensure_ascii=False)
        write_json(directory / f"{int(request_id):04}.response", response)
    print_requests(directory)


def write_json(path, value):
    temporary_path = path.with_name(f".{path.name}.tmp")
    temporary_path.write_text(json.dumps(value))
    temporary_path.rename(path)


if __name__ == "__main__":
    action, directory_name, *arguments = sys.argv[1:]
    Path(directory_name).mkdir(parents=True, exist_ok=True)
    actions = {"serve": serve_requests, "next": print_requests, "answer": store_responses}
    actions[action](Path(directory_name), *arguments)
