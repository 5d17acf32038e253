"""The `countersign-client` command line."""

import argparse
import os
import sys

from countersign_client import __version__


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="countersign-client", description="Report external schedules to Countersign.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser("run", help="wrap a job with check-ins", usage="%(prog)s CODE [options] -- COMMAND...")
    run.add_argument("code", metavar="CODE", help="the external schedule's code")
    run.add_argument("--url", help="check-in URL (default: COUNTERSIGN_CHECK_IN_URL, or requested from the API)")
    run.add_argument("--declared-tools", metavar="TOOL,...", help="the tools that the job declares")

    scan = commands.add_parser("scan", help="report a scheduler's entries")
    schedulers = scan.add_subparsers(dest="scheduler", required=True)
    crontab = schedulers.add_parser("crontab", help="read crontabs (default: the output of crontab -l)")
    kubernetes = schedulers.add_parser("kubernetes", help="read CronJobs, as YAML or JSON")
    workflows = schedulers.add_parser("github-actions", help="read workflows (default: .github/workflows)")
    for reader in (crontab, kubernetes, workflows):
        count = "+" if reader is kubernetes else "*"
        reader.add_argument("paths", nargs=count, metavar="PATH", help="a file, a directory, or - for standard input")
        reader.add_argument("--source", help="a stable name for the input (default: its host and path)")
        reader.add_argument("--dry-run", action="store_true", help="print the reports and send nothing")
    crontab.add_argument("--user", help="read this user's crontab")
    crontab.add_argument("--format", choices=["user", "system"], help="system has a user field (default: by path)")
    crontab.add_argument("--daemon", choices=["debian", "cronie"], help="cron implementation (default: this host's)")
    crontab.add_argument("--timezone", help="the daemon's time zone (default: this host's)")
    kubernetes.add_argument("--timezone", default="UTC", help="kube-controller-manager's time zone (default: UTC)")
    return parser


def main() -> int:
    arguments, job_command = sys.argv[1:], []
    if arguments[:1] == ["run"] and "--" in arguments:
        index = arguments.index("--")
        arguments, job_command = arguments[:index], arguments[index + 1 :]
    parser = build_parser()
    options = parser.parse_args(arguments)
    if options.command == "scan":
        from countersign_client.scan.command import run_scan

        return run_scan(options)
    if not job_command:
        parser.error("run needs a command: run CODE -- COMMAND...")
    from countersign_client.job_wrapper import run_job

    tools = None if options.declared_tools is None else options.declared_tools.replace(",", " ").split()
    url = options.url or os.environ.get("COUNTERSIGN_CHECK_IN_URL")
    return run_job(options.code, job_command, url=url, declared_tools=tools)
