"""`invoke`, the single entry point for tool calls, and the MCP endpoint and OAuth server in front of it."""
