"""Enforces `MAX_RESULT_BYTES` for local commands. The SDK alone would buffer a line of any length."""

import json
import re

from anyio.streams.text import TextReceiveStream
from django.conf import settings

RESULT_TOO_LARGE_CODE = -32_099  # in JSON-RPC's range for errors of the implementation
RETAINED_CHARS = 100
# The `id` of a response either precedes or follows its `result` or `error`.
_RESPONSE_ID = re.compile(
    r'\{(?:"jsonrpc":"2\.0",)?(?:"id":(\d+),(?:"jsonrpc":"2\.0",)?"(?:result|error)"'
    r'|"(?:result|error)".*,"id":(\d+)(?:,"jsonrpc":"2\.0")?\}$)'
)


class SizeLimitedLineStream(TextReceiveStream):
    """Yields complete lines. An oversized line is reduced to its ends, to fail only the request that it answers."""

    def __post_init__(self, encoding: str, errors: str) -> None:
        super().__post_init__(encoding, errors)
        self.chunks: list[str] = []
        self.size_bytes = 0

    async def receive(self) -> str:
        while True:
            *final_chunks, remainder = (await super().receive()).split("\n")
            lines = "".join([self._finish_line(chunk) for chunk in final_chunks])
            self._append_chunk(remainder)
            if lines:
                return lines

    def _append_chunk(self, chunk: str) -> None:
        self.chunks.append(chunk)
        self.size_bytes += len(chunk.encode())
        if self.size_bytes > settings.MAX_RESULT_BYTES:
            line = "".join(self.chunks)
            self.chunks = [line[:RETAINED_CHARS], line[RETAINED_CHARS:][-RETAINED_CHARS:]]

    def _finish_line(self, chunk: str) -> str:
        self._append_chunk(chunk)
        line, size = "".join(self.chunks), self.size_bytes
        self.chunks, self.size_bytes = [], 0
        if size <= settings.MAX_RESULT_BYTES:
            return f"{line}\n"
        if not (id_match := _RESPONSE_ID.match("".join(line.split()))):
            return ""
        error = {"code": RESULT_TOO_LARGE_CODE, "message": "The result is too large"}
        return json.dumps({"jsonrpc": "2.0", "id": int(id_match[1] or id_match[2]), "error": error}) + "\n"
