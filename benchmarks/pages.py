"""Every page and API list on a large install, against its time on a small one.

    python -m benchmarks pages [PART_OF_A_PATH...]

The sizes are in benchmarks/seeding.py. Requests alternate between the installs, and the fastest of each is used.
"""

import sys

from benchmarks.install_process import create_install_process

MAX_RATIO = 2
ROUNDS, EXTRA_ROUNDS = 3, 9  # a slow page gets extra rounds, in case the machine was busy
COLD_CACHE_PATHS = ["/api/v1/why/listing", "/agents/", "/standing-agents/", "/"]


def compare_page(installs, who, pattern, is_cache_cold=False):
    """Return the large-to-small time ratio and a report line, or None if `who` gets no page at `pattern`."""
    statuses = [call_remote("page_requests.time_request", who, pattern)[0] for call_remote in installs]
    if max(statuses) >= 500:
        return float("inf"), f"{statuses} {who} {pattern}"
    if statuses != [200, 200]:
        return None
    best = [(float("inf"), float("inf"))] * 2
    for round_number in range(1, ROUNDS + EXTRA_ROUNDS + 1):
        for index, call_remote in enumerate(installs):
            if is_cache_cold:
                call_remote("page_requests.bump_revision")
            best[index] = tuple(map(min, best[index], call_remote("page_requests.time_request", who, pattern)[1:]))
        (small, small_queries), (large, large_queries) = best
        if round_number >= ROUNDS and (large / small < 0.75 * MAX_RATIO or large > 0.5):
            break
    queries = f"{small_queries:3} {'=' if small_queries == large_queries else '≠'} {large_queries:<3}"
    return large / small, f"{large / small:6.1f}× {small * 1000:8.1f} {large * 1000:8.1f}  {queries}  {who:9}{pattern}"


def print_report(installs, path_filters):
    patterns = [
        pattern
        for pattern in installs[0]("page_requests.list_patterns")
        if not path_filters or any(part in pattern for part in path_filters)
    ]
    comparisons = [
        compare_page(installs, who, pattern) for pattern in patterns for who in ("admin", "reviewer", "member")
    ]
    results = sorted(filter(None, comparisons), reverse=True)
    print("  ratio small ms large ms    queries", *(line for _, line in results), sep="\n")
    print(f"{sum(ratio <= MAX_RATIO for ratio, _ in results)} of {len(results)} are within {MAX_RATIO}×.", flush=True)
    if not path_filters:
        for call_remote in installs:
            print(
                "A rule's replay takes {:.3f} s: {}".format(
                    *min(call_remote("page_requests.time_rule_replay") for _ in range(ROUNDS))
                )
            )
        print("The first request after a change:")
        for pattern in COLD_CACHE_PATHS:
            print(compare_page(installs, "admin", pattern, is_cache_cold=True)[1])


def main():
    with create_install_process() as small, create_install_process() as large:
        small("seeding.seed_named_size", "small")
        large("seeding.seed_named_size", "large")
        print_report([small, large], sys.argv[1:])
