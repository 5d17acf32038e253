"""The `run` command: execute a job between two check-ins, without affecting its streams or exit status."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import quote, urlsplit

from countersign_client.http_client import RequestError, request_api, send_request

REQUEST_TIMEOUT_SECONDS = 3
RETRY_DELAY_SECONDS = 0.5
MAX_EXIT_DELAY_SECONDS = 5
MAX_CALLED_TOOLS_BYTES = 1024 * 1024
TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGQUIT)
FORWARDED_SIGNALS = (*TERMINAL_SIGNALS, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class CheckInSender(threading.Thread):
    """Sends a run's check-ins in order, on a daemon thread, so that a stalled server cannot block the job."""

    def __init__(self, code: str, url: str | None, declared_tools: list[str] | None) -> None:
        super().__init__(daemon=True)
        self.code = code
        self.url = url
        self.run_id = uuid.uuid4()
        self.body = {} if declared_tools is None else {"declared_tools": declared_tools}
        self.job_finished = threading.Event()
        self.exit_status = 0
        self.called_tools: list[str] | None = None

    def run(self) -> None:
        self._send_check_in("start", self.body)
        self.job_finished.wait()
        called_tools = {} if self.called_tools is None else {"called_tools": self.called_tools}
        self._send_check_in(str(self.exit_status), self.body | called_tools)

    def report_exit(self, exit_status: int, called_tools: list[str] | None) -> None:
        self.exit_status, self.called_tools = exit_status, called_tools
        self.job_finished.set()
        self.join(MAX_EXIT_DELAY_SECONDS)
        if self.is_alive():
            _print_warning(f"{self.code}: check-in timed out after {MAX_EXIT_DELAY_SECONDS} s")

    def _send_check_in(self, suffix: str, body: dict[str, list[str]]) -> None:
        for is_last_attempt in (False, True):
            try:
                send_request("POST", self._build_url(suffix), body, timeout=REQUEST_TIMEOUT_SECONDS)
                return
            except (RequestError, ValueError) as error:
                if is_last_attempt or (getattr(error, "status", None) or 500) < 500:
                    _print_warning(f"{self.code}: check-in /{suffix} failed: {error}")
                    return
            time.sleep(RETRY_DELAY_SECONDS)

    def _build_url(self, suffix: str) -> str:
        if not self.url:
            path = f"external-schedules/{quote(self.code, safe='')}"
            schedule = request_api("GET", path, timeout=REQUEST_TIMEOUT_SECONDS)
            if not isinstance(schedule, dict) or not schedule.get("check_in_url"):
                raise RequestError(f"the response to GET {path} has no check_in_url", 200)
            self.url = str(schedule["check_in_url"])
        address = urlsplit(self.url)
        query = "&".join(filter(None, [address.query, f"rid={self.run_id}"]))
        return address._replace(path=f"{address.path.rstrip('/')}/{suffix}", query=query).geturl()


def run_job(code: str, command: list[str], *, url: str | None, declared_tools: list[str] | None) -> int:
    """Return the exit status of `command`. If a signal terminated it, terminate this process with the same signal."""
    sender = CheckInSender(code, url, declared_tools)
    with ExitStack() as stack:
        environment = dict(os.environ)
        tools_path = None
        try:
            directory = tempfile.TemporaryDirectory(prefix="countersign-", ignore_cleanup_errors=True)
            tools_path = Path(stack.enter_context(directory), "called-tools")
        except OSError as error:  # Containers often have a read-only file system.
            if declared_tools is not None:
                _print_warning(f"{code}: cannot record called tools: {error}")
        environment["COUNTERSIGN_CALLED_TOOLS_FILE"] = str(tools_path or os.devnull)
        return_code = _execute_command(command, environment, sender)
        exit_status = return_code if return_code >= 0 else 128 - return_code
        sender.report_exit(exit_status, _read_called_tools(tools_path) if tools_path else None)
    if return_code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Do not overwrite the job's core dump.
        with suppress(OSError):  # SIGKILL accepts no handler.
            signal.signal(-return_code, signal.SIG_DFL)
        os.kill(os.getpid(), -return_code)
    return exit_status


def _execute_command(command: list[str], environment: dict[str, str], sender: CheckInSender) -> int:
    process: subprocess.Popen[bytes] | None = None
    pending_signals: list[int] = []

    def forward_signal(signal_number: int, frame: object) -> None:
        if process is None:
            pending_signals.append(signal_number)
        elif signal_number not in TERMINAL_SIGNALS or not _is_terminal_foreground():
            process.send_signal(signal_number)

    for number in FORWARDED_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # The job inherits ignored signals, as under nohup.
            signal.signal(number, forward_signal)
    try:
        process = _start_process(command, environment)
    except OSError as error:
        _print_warning(f"cannot execute {command[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126
    finally:
        sender.start()
    for pending_signal in pending_signals:
        process.send_signal(pending_signal)
    return process.wait()


def _start_process(command: list[str], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # A shell runs a script that has no #! line, so the job worked before it was wrapped.
    script = shutil.which(command[0]) or command[0]
    return subprocess.Popen(["/bin/sh", script, *command[1:]], env=environment, close_fds=False)


def _is_terminal_foreground() -> bool:
    """A terminal signals its whole foreground process group, so forwarding Ctrl-C would deliver it twice."""
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _read_called_tools(path: Path) -> list[str] | None:
    """Return None if the job did not report. An empty file reports that it called no tool."""
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            content = file.read(MAX_CALLED_TOOLS_BYTES + 1)
    except OSError:
        return None
    if len(content) > MAX_CALLED_TOOLS_BYTES:
        _print_warning(f"COUNTERSIGN_CALLED_TOOLS_FILE exceeds {MAX_CALLED_TOOLS_BYTES} bytes and was not reported")
        return None
    return list(dict.fromkeys(content.split()))


def _print_warning(message: str) -> None:
    # Unbuffered: a failed flush of sys.stderr at shutdown would change the exit status.
    if sys.stderr is not None:
        with suppress(OSError):
            os.write(2, f"countersign-client: {message}\n".encode(errors="replace"))
