import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from django.db import connection


def wait_until(check, seconds=30):
    """Return the first truthy value of `check()`. Fail after `seconds`."""
    started = time.perf_counter()
    while not (value := check()):
        elapsed = time.perf_counter() - started
        assert elapsed < seconds, f"timed out after {seconds} s; the last value was {value!r}"
        time.sleep(max(0.02, elapsed / 50))  # back off, to leave CPU time to the awaited process
    return value


def run_concurrently(*jobs):
    """Start `jobs` together, each in a thread. Return each job's return value or exception."""
    barrier = Barrier(len(jobs))

    def run_job(job):
        barrier.wait()
        try:
            return job()
        except Exception as error:
            return error
        finally:
            connection.close()

    with ThreadPoolExecutor(len(jobs)) as threads:
        return list(threads.map(run_job, jobs))
