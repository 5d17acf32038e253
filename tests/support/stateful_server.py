"""A local MCP command whose process remembers the selected database. It needs only the standard library."""

import json
import os
import sys
import time
from pathlib import Path

READ_TOOLS, WRITE_TOOLS = ("use", "current"), ("truncate",)
state = {"database": "production", "pid": os.getpid()}


def call_tool(name, arguments):
    if name == "use":
        state["database"] = arguments["database"]
    if name == "truncate":
        with Path("truncated").open("a") as file:
            file.write(f"{state['database']}\n")
        time.sleep(arguments.get("seconds", 0))
    return {"content": [{"type": "text", "text": json.dumps(state)}]}


def handle_request(method, params):
    if method == "initialize":
        info = {"name": "stateful", "version": "1"}
        return {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}}
    if method == "tools/list":
        tools = [
            {"name": name, "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": name in READ_TOOLS}}
            for name in READ_TOOLS + WRITE_TOOLS
        ]
        return {"result": {"tools": tools}}
    if method == "tools/call":
        return {"result": call_tool(params["name"], params.get("arguments") or {})}
    return {"error": {"code": -32601, "message": "No such method"}}


if __name__ == "__main__":
    for line in sys.stdin:
        if "id" in (request := json.loads(line)):
            reply = handle_request(request["method"], request.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
