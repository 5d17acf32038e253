"""A model on loopback that makes a fixed list of tool calls, in Anthropic's, OpenAI's and Google's streaming formats.

It is also the clients' HTTP proxy, which records and refuses every request for another host.
"""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def build_anthropic_events(index, call):
    block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": "Done."}
    if call:
        block = {"type": "tool_use", "id": f"toolu_{index}", "name": call[0], "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(call[1])}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{index}", "type": "message", "role": "assistant", "model": "scripted", "content": []}
    return [
        {"type": "message_start", "message": message | {"usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use" if call else "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]


def build_openai_events(index, call):
    item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}
    if call:
        namespace, _, name = call[0].rpartition("/")
        item = {"call_id": f"call_{index}", "name": name} | ({"namespace": namespace} if namespace else {})
        if isinstance(call[1], str):
            item |= {"type": "custom_tool_call", "input": call[1]}
        else:
            item |= {"type": "function_call", "arguments": json.dumps(call[1])}
    return [
        {"type": "response.created", "response": {"id": f"resp_{index}"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": f"resp_{index}"}},
    ]


def build_google_events(index, call):
    part = {"functionCall": {"name": call[0], "args": call[1]}} if call else {"text": "Done."}
    return [{"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}]


BUILDERS_BY_PATH_SUFFIX = {
    "/v1/messages": build_anthropic_events,
    "/v1/responses": build_openai_events,
    ":streamGenerateContent": build_google_events,
}


class ScriptedModelHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not self.path.startswith("/"):
            self.server.proxied_targets.append(self.path)
            return self.send_error(403)
        path = self.path.partition("?")[0]
        build_events = next((build for end, build in BUILDERS_BY_PATH_SUFFIX.items() if path.endswith(end)), None)
        if build_events is None:
            return self.send_error(404)
        request, call = json.loads(body), None
        if request.get("tools"):  # a request without tools is for a title or a summary
            self.server.requests.append(request)
            call = next(self.server.script, None)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in build_events(len(self.server.requests), call):
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())
        return None

    do_GET = do_HEAD = do_CONNECT = do_POST

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_scripted_model():
    """Yield the server. Set its `script` to an iterator of (tool name, arguments), which advances once per turn."""
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedModelHandler) as server:
        server.script, server.requests, server.proxied_targets = iter(()), [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
