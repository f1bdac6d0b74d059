"""A model server with scripted replies, which serves the Ollama and OpenAI APIs."""

import json
import threading
from collections import deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.standing_replies import find_standing_reply

NAME = "scripted"


def make_tool_call(name, **arguments):
    return {"name": name, "arguments": arguments}


def make_shell_call(command, **arguments):
    return make_tool_call("run_shell", command=command, **arguments)


@dataclass
class RawResponse:
    """An exact response. `body` is bytes, or an iterable of bytes that may block or never end."""

    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


@dataclass
class TruncatedResponse:
    """A reply that reached the length limit."""

    reply: object


class ScriptedModel:
    """A reply is a str, a tool call, a list of these, a RawResponse, a TruncatedResponse, or a
    function of the request body. With no replies left, the server returns HTTP 400.

    The client retries an empty reply once.
    """

    name = NAME

    def __init__(self, replies=(), tools=True, thinking=False, context=32768, size=70 * 10**9):
        self.replies = deque(replies)
        self.tools, self.thinking, self.context, self.size = tools, thinking, context, size
        self.requests = []
        self.warm_ups = []
        # Answers routine requests without using or recording a scripted reply. May be None.
        self.find_standing_reply = find_standing_reply
        self.standing_requests = []
        # The sum for a reply, if the request asks for it. None: the server gives none.
        self.log_probability = -0.1
        # (path, headers) of every request.
        self.request_log = []
        # Responses by path, in place of the usual ones: a RawResponse, JSON or a function.
        self.routes = {}
        self.client_disconnected = threading.Event()

    def add_replies(self, *replies):
        self.replies.extend(replies)

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.model = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def handle_request(self, path, body):
        if path in self.routes:
            route = self.routes[path]
            return route(body) if callable(route) else route
        if path == "/api/version":
            return {"version": "0.24.0"}
        if path == "/api/tags":
            return {"models": [{"name": NAME}]}
        if path == "/v1/models":
            entry = {"id": NAME, "max_model_len": self.context, "meta": {"n_params": self.size}}
            return {"data": [entry | {"supported_parameters": ["tools"] * self.tools}]}
        if path not in ("/api/show", "/api/chat", "/v1/chat/completions"):
            return RawResponse(b"404 page not found", 404)
        if body["model"] != NAME:
            return make_error_response(404, f"model '{body['model']}' not found")
        if path == "/api/show":
            return {
                "capabilities": ["completion"]
                + ["tools"] * self.tools
                + ["thinking"] * self.thinking,
                "model_info": {
                    "general.architecture": "llama",
                    "general.parameter_count": self.size,
                    "llama.context_length": self.context,
                },
            }
        return self._handle_chat(body, encode_ndjson if path == "/api/chat" else encode_events)

    def _handle_chat(self, body, encode):
        if 1 in (body.get("options", {}).get("num_predict"), body.get("max_tokens")):
            self.warm_ups.append(body)
            return encode([], [], "length")
        if self.find_standing_reply and (text := self.find_standing_reply(body)):
            self.standing_requests.append(body)
            return encode([text], [], "stop")
        self.requests.append(body)
        if body.get("tools") and not self.tools:
            return make_error_response(400, f"{NAME} does not support tools")
        if body.get("think") and not self.thinking:
            return make_error_response(400, f"{NAME} does not support thinking")
        if not self.replies:
            return make_error_response(400, "the script has no reply left")
        reply = self.replies.popleft()
        reply = reply(body) if callable(reply) else reply
        if isinstance(reply, RawResponse):
            return reply
        reply, finish_reason = (
            (reply.reply, "length") if isinstance(reply, TruncatedResponse) else (reply, "stop")
        )
        parts = reply if isinstance(reply, list) else [reply]
        text = "".join(part for part in parts if isinstance(part, str))
        calls = [part for part in parts if isinstance(part, dict)]
        has_logprobs = body.get("logprobs") and self.log_probability is not None
        logprobs = [{"logprob": self.log_probability / 2}] * 2 if has_logprobs else None
        return encode(split_in_half(text), calls, finish_reason, logprobs)


def make_error_response(status, message, **headers):
    return RawResponse(json.dumps({"error": message}).encode(), status, headers)


def split_in_half(text):
    return [half for half in (text[: len(text) // 2], text[len(text) // 2 :]) if half]


def encode_ndjson(texts, calls, finish_reason, logprobs=None):
    messages = [{"content": text} for text in texts]
    messages += [{"content": "", "tool_calls": [{"function": call}]} for call in calls]
    chunks = [{"message": {"role": "assistant", **message}, "done": False} for message in messages]
    chunks.append(
        {"done": True, "done_reason": finish_reason, "prompt_eval_count": 11, "eval_count": 7}
    )
    chunks[0]["logprobs"] = logprobs
    lines = [json.dumps(chunk, ensure_ascii=False) + "\n" for chunk in chunks]
    return RawResponse("".join(lines).encode(), headers={"content-type": "application/x-ndjson"})


def encode_events(texts, calls, finish_reason, logprobs=None):
    deltas = [{"content": text} for text in texts]
    for index, call in enumerate(calls):
        parts = [{"id": f"call_{index}", "function": {"name": call["name"], "arguments": ""}}]
        parts += [
            {"function": {"arguments": h}} for h in split_in_half(json.dumps(call["arguments"]))
        ]
        deltas += [{"tool_calls": [{"index": index, **piece}]} for piece in parts]
    return make_event_stream(
        *({"choices": [{"delta": delta}]} for delta in deltas),
        {
            "choices": [
                {"delta": {}, "logprobs": {"content": logprobs}, "finish_reason": finish_reason}
            ]
        },
        {"choices": [], "usage": {"prompt_tokens": 11, "completion_tokens": 7}},
    )


def make_event_stream(*chunks):
    lines = [f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n" for chunk in chunks]
    body = "".join([*lines, "data: [DONE]\n\n"]).encode()
    return RawResponse(body, headers={"content-type": "text/event-stream"})


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_POST(self):
        model = self.server.model
        data = self.rfile.read(int(self.headers.get("content-length", 0)))
        model.request_log.append((self.path, self.headers))
        response = model.handle_request(self.path, json.loads(data) if data else None)
        if not isinstance(response, RawResponse):
            headers = {"content-type": "application/json"}
            response = RawResponse(json.dumps(response).encode(), headers=headers)
        try:
            self.send_response(response.status)
            for name, value in response.headers.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            for chunk in [response.body] if isinstance(response.body, bytes) else response.body:
                self.wfile.write(chunk)
        except OSError:
            model.client_disconnected.set()

    do_GET = do_HEAD = do_POST

    def log_message(self, *_):
        pass
