import pytest

from harness.fault_run import run_with_faults


@pytest.mark.timeout(400)
def test_a_short_fault_run_violates_no_invariant(tmp_path):
    report = run_with_faults(tmp_path, writes=180, every=30)

    assert not any(report["broken"].values()), report
    assert len(report["faults"]) == 5
    assert report["retried"]
