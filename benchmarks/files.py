"""Imports, exports and the page that reconciles them, at a usual size and at ten times that.

    python -m benchmarks files

Times are the CPU time of the install's process, which is the least sensitive to load. They exclude PostgreSQL.
"""

from benchmarks.install_process import create_install_process


def main():
    timings = []
    for scale in (1, 10):
        with create_install_process() as call_remote:
            timings.append(call_remote("file_timings.measure_files", scale))
    print("  ratio     usual ten times")
    for label, baseline in timings[0].items():
        print(f"{timings[1][label] / baseline:6.1f}× {baseline:9.1f} {timings[1][label]:9.1f}  {label}")
