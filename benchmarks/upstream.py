"""A server that responds immediately, so that timings measure the gateway in front of it.

It speaks MCP at /mcp, and answers a GET of /echo with its query and one of /large with 100 MiB.
A call with the key "hang" gets no response.
"""

import asyncio
import json
import os

TOOLS = [
    {
        "name": f"tool_{number}",
        "description": f"Looks record {number} up by its key, and returns it.",
        "inputSchema": {"type": "object", "required": ["key"], "properties": {"key": {"type": "string"}}},
        "annotations": {"readOnlyHint": True},
    }
    for number in range(int(os.environ.get("TOOLS", 942)))
]


def get_result(method, params):
    if method == "initialize":
        server = {"name": "upstream", "version": "1"}
        return {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": server}
    if method == "tools/list":
        return {"tools": TOOLS}
    if method == "tools/call":
        return {"content": [{"type": "text", "text": params["arguments"]["key"]}]}
    return {} if method == "ping" else None


async def app(scope, receive, send):
    body, has_more_body = b"", True
    while has_more_body:
        message = await receive()
        body, has_more_body = body + message.get("body", b""), message.get("more_body")
    status, response_body = 405, b""
    if scope["path"] == "/large":
        status, response_body = 200, b" " * 100 * 2**20
    elif scope["path"] == "/echo":
        status, response_body = 200, json.dumps({"query": scope["query_string"].decode()}).encode()
    elif scope["method"] == "POST":
        request, status = json.loads(body), 202
        if (request.get("params") or {}).get("arguments") == {"key": "hang"}:
            await asyncio.sleep(120)
        if "id" in request:
            result = get_result(request["method"], request.get("params"))
            outcome = {"error": {"code": -32601, "message": "No such method"}} if result is None else {"result": result}
            status, response_body = 200, json.dumps({"jsonrpc": "2.0", "id": request["id"], **outcome}).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(response_body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": response_body})
