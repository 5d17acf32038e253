"""A local MCP command of the handshake era. It needs only the standard library, so it starts quickly."""

import json
import os
import sys
import time
from pathlib import Path

READ_TOOLS, WRITE_TOOLS = ("about", "large", "stall"), ("crash",)


def call_tool(name):
    if name == "crash":
        with Path("crashes").open("a") as file:
            file.write("x")
        os._exit(1)
    if name == "stall":
        time.sleep(60)
    process_info = json.dumps({"pid": os.getpid(), "cwd": str(Path.cwd()), "env": dict(os.environ)})
    return {"content": [{"type": "text", "text": "x" * 50_000 if name == "large" else process_info}]}


def handle_request(method, params):
    if method == "initialize":
        server_info = {"name": "local", "version": "1"}
        return {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": server_info}}
    if method == "tools/list":
        tools = [
            {"name": name, "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": name in READ_TOOLS}}
            for name in READ_TOOLS + WRITE_TOOLS
        ]
        return {"result": {"tools": tools}}
    if method == "tools/call":
        return {"result": call_tool(params["name"])}
    return {"error": {"code": -32601, "message": "No such method"}}


if __name__ == "__main__":
    if len(sys.argv) > 1:
        Path(sys.argv[1]).touch()  # records that the command was started
    for line in sys.stdin:
        if "id" in (request := json.loads(line)):
            reply = handle_request(request["method"], request.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
