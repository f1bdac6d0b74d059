"""Scripted servers that enforce the documented rules of a hosted provider.

Each one attaches reasoning to its replies, and returns HTTP 400 for a request that breaks a rule.
"""

import hashlib
import json
import re

from tests.support.scripted import (
    NAME,
    RawResponse,
    ScriptedModel,
    encode_events,
    encode_ndjson,
    make_error_response,
    make_event_stream,
    split_in_half,
)

THOUGHT = "I should look first."


class RuleViolation(Exception):
    pass


def require(condition, message):
    if not condition:
        raise RuleViolation(message)


def compute_signature(*values):
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def encode_named_events(*events):
    lines = [f"event: {e['type']}\ndata: {json.dumps(e, ensure_ascii=False)}\n\n" for e in events]
    return RawResponse("".join(lines).encode(), headers={"content-type": "text/event-stream"})


def parse_events(response):
    lines = response.body.decode().split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


class ProviderServer(ScriptedModel):
    endpoint = None
    has_log_probability = True

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.find_standing_reply = None
        self.violations = []

    def handle_request(self, path, body):
        path = path.partition("?")[0]
        if path != self.endpoint or path in self.routes:
            return super().handle_request(path, body)
        if body["model"] != NAME:
            return make_error_response(404, {"message": f"model: {body['model']}"})
        try:
            self.validate_request(body)
        except RuleViolation as violation:
            self.violations.append(str(violation))
            return self.encode_violation(str(violation))
        return self._handle_chat(body, lambda *reply: self.encode_reply(body, *reply))

    def encode_violation(self, message):
        return make_error_response(400, {"type": "invalid_request_error", "message": message})


class OllamaServer(ProviderServer):
    endpoint = "/api/chat"

    def validate_request(self, body):
        for call in (c for m in body["messages"] for c in m.get("tool_calls", ())):
            require(isinstance(call["function"]["arguments"], dict), "can't find closing '}'")

    def encode_reply(self, body, *reply):
        chunks = [json.loads(line) for line in encode_ndjson(*reply).body.split(b"\n") if line]
        chunks[-1]["prompt_eval_cached_count"] = 5
        chunks.insert(0, {"message": {"content": "", "thinking": THOUGHT}})
        lines = [json.dumps(chunk, ensure_ascii=False) + "\n" for chunk in chunks]
        return RawResponse("".join(lines).encode())

    def encode_text_chunk(self, text):
        return json.dumps({"message": {"content": text}}).encode() + b"\n"

    def encode_stream_error(self, error):
        return json.dumps({"error": error}).encode() + b"\n"


class ChatServer(ProviderServer):
    endpoint = "/v1/chat/completions"
    cache_usage = {"prompt_tokens_details": {"cached_tokens": 5}}

    def validate_request(self, body):
        unanswered_ids = []
        for message in [*body["messages"], {"role": "end"}]:
            if message["role"] == "tool":
                require(message["tool_call_id"] in unanswered_ids, "unknown tool_call_id")
                unanswered_ids.remove(message["tool_call_id"])
                continue
            require(not unanswered_ids, "tool_calls must be followed by tool messages")
            for call in message.get("tool_calls", ()):
                require(isinstance(call["function"]["arguments"], str), "expected a string")
                unanswered_ids.append(call["id"])
            if message["role"] == "assistant":
                self.validate_reply(message)

    def validate_reply(self, message):
        require(message.keys() <= {"role", "content", "tool_calls"}, "unknown property")

    def encode_reply(self, body, *reply):
        chunks = parse_events(encode_events(*reply))
        chunks[-1]["usage"] |= self.cache_usage
        deltas = self.add_reasoning([chunk["choices"][0]["delta"] for chunk in chunks[:-2]])
        return make_event_stream(*({"choices": [{"delta": d}]} for d in deltas), *chunks[-2:])

    def add_reasoning(self, deltas):
        return deltas

    def encode_text_chunk(self, text):
        return f"data: {json.dumps({'choices': [{'delta': {'content': text}}]})}\n\n".encode()

    def encode_stream_error(self, error):
        return f"data: {json.dumps({'error': error})}\n\n".encode()


class GeminiServer(ChatServer):
    SIGNATURE = compute_signature(THOUGHT)

    def validate_reply(self, message):
        for call in message.get("tool_calls", ())[:1]:
            signature = call.get("extra_content", {}).get("google", {}).get("thought_signature")
            require(signature, "Function call is missing a thought_signature in functionCall parts")
            is_valid = signature in (self.SIGNATURE, "skip_thought_signature_validator")
            require(is_valid, "Corrupted thought signature.")

    def add_reasoning(self, deltas):
        for delta in [delta for delta in deltas if "tool_calls" in delta][:1]:
            signature = {"google": {"thought_signature": self.SIGNATURE}}
            delta["tool_calls"][0]["extra_content"] = signature
        return deltas

    def encode_violation(self, message):
        return RawResponse(json.dumps([{"error": {"code": 400, "message": message}}]).encode(), 400)


class DeepSeekServer(ChatServer):
    cache_usage = {"prompt_cache_hit_tokens": 5}

    def validate_reply(self, message):
        require(
            message.get("reasoning_content") or "tool_calls" not in message,
            "The `reasoning_content` in the thinking mode must be passed back to the API.",
        )

    def add_reasoning(self, deltas):
        return [{"reasoning_content": half} for half in split_in_half(THOUGHT)] + deltas


class OpenRouterServer(ChatServer):
    BLOCK = {"type": "reasoning.text", "index": 0, "format": "anthropic-claude-v1"}
    ENCRYPTED_BLOCK = {"type": "reasoning.encrypted", "index": 0, "data": "b3BhcXVl"}

    def validate_reply(self, message):
        signed_block = self.BLOCK | {"text": THOUGHT, "signature": compute_signature(THOUGHT)}
        is_valid = message.get("reasoning_details") in (None, [signed_block, self.ENCRYPTED_BLOCK])
        require(is_valid, "Invalid `signature` in `thinking` block")

    def add_reasoning(self, deltas):
        fragments = [self.BLOCK | {"text": half} for half in split_in_half(THOUGHT)]
        fragments += [self.BLOCK | {"signature": compute_signature(THOUGHT)}, self.ENCRYPTED_BLOCK]
        return [{"reasoning_details": [fragment]} for fragment in fragments] + deltas

    def encode_violation(self, message):
        error = {"message": "Provider returned error", "metadata": {"raw": message}}
        return make_error_response(400, error)


class MistralServer(ChatServer):
    def validate_request(self, body):
        super().validate_request(body)
        roles = [message["role"] for message in body["messages"]]
        for pair in zip(roles, roles[1:], strict=False):
            require(pair != ("tool", "user"), "Unexpected role 'user' after role 'tool'")
            require(pair != ("user", "user"), "conversation roles must alternate")

    def validate_reply(self, message):
        super().validate_reply(message)
        has_content = message["content"] or "tool_calls" in message
        require(has_content, "Assistant message must have either content or tool_calls")

    def add_reasoning(self, deltas):
        for delta in deltas:
            if "content" in delta:
                delta["content"] = [{"type": "text", "text": delta["content"]}]
        thinking = {"type": "thinking", "thinking": [{"type": "text", "text": THOUGHT}]}
        return [{"content": [thinking]}, *deltas]


class AnthropicServer(ProviderServer):
    """A thinking block's signature covers its text and the messages before it."""

    endpoint = "/v1/messages"
    has_log_probability = False

    def handle_request(self, path, body):
        thinking = {"types": {"adaptive": {"supported": self.thinking}}}
        entry = {"id": NAME, "max_input_tokens": self.context, "max_tokens": 20000}
        entry["capabilities"] = {"thinking": thinking}
        routes = {"/v1/models": {"data": [entry]}, f"/v1/models/{NAME}": entry}
        return routes.get(path) or super().handle_request(path, body)

    def validate_request(self, body):
        require(self.request_log[-1][1]["anthropic-version"], "anthropic-version is required")
        require(0 < body.get("max_tokens", 0) <= 20000, "max_tokens is out of range")
        require(not {"thinking", "temperature"} <= body.keys(), "temperature must be 1")
        require(all(stop.strip() for stop in body.get("stop_sequences", ())), "blank sequence")
        require(all("input_schema" in tool for tool in body.get("tools", ())), "no input_schema")
        require(json.dumps(body).count('"cache_control"') <= 4, "at most 4 cache_control blocks")
        all_ids, unanswered_ids = set(), []
        for index, message in enumerate(body["messages"]):
            blocks = message["content"]
            require(message["role"] == ("user", "assistant")[index % 2], "unexpected role")
            require(blocks, "messages must have non-empty content")
            result_ids = [block.get("tool_use_id") for block in blocks]
            require(result_ids[: len(unanswered_ids)] == unanswered_ids, "tool_result must follow")
            require(not any(result_ids[len(unanswered_ids) :]), "unexpected tool_use_id")
            unanswered_ids = [block["id"] for block in blocks if block["type"] == "tool_use"]
            for call_id in unanswered_ids:
                require(re.fullmatch(r"[\w-]+", call_id), "id should match the pattern")
                require(call_id not in all_ids, "tool_use ids must be unique")
                all_ids.add(call_id)
            for block in blocks:
                require(block.get("text", "x").strip(), "text blocks must be non-empty")
                if block["type"] == "thinking":
                    expected = self._sign_block(block["thinking"], body["messages"][:index])
                    require(block["signature"] == expected, "Invalid `signature` in `thinking`")

    def _sign_block(self, text, messages):
        blocks = [block | {"cache_control": None} for m in messages for block in m["content"]]
        return compute_signature(text, blocks)

    def encode_reply(self, body, texts, calls, finish_reason, logprobs=None):
        thinking = [{"type": "thinking_delta", "thinking": h} for h in split_in_half(THOUGHT)]
        signature = self._sign_block(THOUGHT, body.get("messages", ()))
        thinking.append({"type": "signature_delta", "signature": signature})
        blocks = [
            ({"type": "thinking", "thinking": "", "signature": ""}, thinking),
            ({"type": "text", "text": ""}, [{"type": "text_delta", "text": t} for t in texts]),
            ({"type": "redacted_thinking", "data": "b3BhcXVl"}, []),
        ]
        for index, call in enumerate(calls):
            call_id = f"toolu_{len(self.requests)}_{index}"
            halves = split_in_half(json.dumps(call["arguments"]))
            deltas = [{"type": "input_json_delta", "partial_json": half} for half in halves]
            block = {"type": "tool_use", "id": call_id, "name": call["name"], "input": {}}
            blocks.append((block, deltas))
        usage = {"input_tokens": 2, "cache_creation_input_tokens": 4, "cache_read_input_tokens": 5}
        message = {"role": "assistant", "content": [], "usage": usage | {"output_tokens": 1}}
        events = [{"type": "message_start", "message": message}, {"type": "ping"}]
        for index, (block, deltas) in enumerate(blocks):
            events.append({"type": "content_block_start", "index": index, "content_block": block})
            events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
            events.append({"type": "content_block_stop", "index": index})
        reasons = {"length": "max_tokens", "stop": "tool_use" if calls else "end_turn"}
        delta = {"stop_reason": reasons[finish_reason]}
        events.append({"type": "message_delta", "delta": delta, "usage": {"output_tokens": 7}})
        return encode_named_events(*events, {"type": "message_stop"})

    def encode_text_chunk(self, text):
        delta = {"type": "text_delta", "text": text}
        return encode_named_events({"type": "content_block_delta", "index": 0, "delta": delta}).body

    def encode_stream_error(self, error):
        return encode_named_events({"type": "error", "error": error}).body


class ResponsesServer(ProviderServer):
    endpoint = "/v1/responses"
    has_log_probability = False

    def validate_request(self, body):
        require(body.get("store") is False, "this organization has zero data retention")
        require(not body.keys() & {"stop", "max_tokens", "messages"}, "Unknown parameter")
        require(body.get("max_output_tokens", 16) >= 16, "max_output_tokens is below 16")
        for tool in body.get("tools", ()):
            require("name" in tool and tool["strict"] is False, "invalid function tool")
        items, reasoning_id = body["input"], None
        for item, next_item in zip(items, [*items[1:], {}], strict=False):
            if item.get("type") == "reasoning":
                reasoning_id = item["id"]
                is_valid = item.get("encrypted_content") == compute_signature(reasoning_id)
                require(is_valid and "summary" in item, "The encrypted content is not valid.")
                require("id" in next_item, "'reasoning' was provided without its following item")
            elif "id" in item:
                is_paired = item["id"].split("_")[1] == str(reasoning_id).removeprefix("rs_")
                require(is_paired, "Item was provided without its required 'reasoning' item")
        call_ids, output_ids = (
            [item["call_id"] for item in items if item.get("type") == item_type]
            for item_type in ("function_call", "function_call_output")
        )
        require(call_ids == output_ids, "No tool output found for function call")

    def encode_reply(self, body, texts, calls, finish_reason, logprobs=None):
        turn = len(self.requests)
        items = [{"type": "reasoning", "id": f"rs_{turn}", "summary": []}]
        if "reasoning.encrypted_content" in body.get("include", ()):
            items[0]["encrypted_content"] = compute_signature(f"rs_{turn}")
        if texts:
            content = [{"type": "output_text", "text": "".join(texts), "annotations": []}]
            message = {"type": "message", "role": "assistant", "phase": "commentary"}
            items.append(message | {"id": f"msg_{turn}", "content": content})
        for index, call in enumerate(calls):
            ids = {"id": f"fc_{turn}_{index}", "call_id": f"call_{turn}_{index}"}
            function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
            items.append({"type": "function_call", **ids, **function})
        usage = {"input_tokens": 11, "output_tokens": 7}
        usage["input_tokens_details"] = {"cached_tokens": 5}
        status = "completed" if finish_reason == "stop" else "incomplete"
        return encode_named_events(
            {"type": "response.created", "response": {"error": None, "usage": None}},
            *({"type": "response.output_text.delta", "delta": text} for text in texts),
            *({"type": "response.output_item.done", "item": item} for item in items),
            {"type": f"response.{status}", "response": {"output": items, "usage": usage}},
        )

    def encode_text_chunk(self, text):
        return encode_named_events({"type": "response.output_text.delta", "delta": text}).body

    def encode_stream_error(self, error):
        return encode_named_events({"type": "response.failed", "response": {"error": error}}).body


API_SERVERS = [OllamaServer, ChatServer, AnthropicServer, ResponsesServer]
PROVIDER_SERVERS = [*API_SERVERS, GeminiServer, DeepSeekServer, OpenRouterServer, MistralServer]
