"""The HTTP protocol for tools that the client executes. docs/client-protocol.md describes it."""
