"""The benchmark's verdicts and checks. No test here depends on how long anything takes."""

import pytest

from benchmarks import report, timing
from benchmarks.subjects import job
from benchmarks.tables import TABLES, case
from benchmarks.timing import Row

pytestmark = pytest.mark.slow

OURS = case("gateway.check")
ROW = Row("Work", OURS, {"slow": OURS, "fast": OURS}, 3)


@pytest.mark.parametrize(
    ("row", "seconds", "verdict"),
    [
        (ROW, [1, 9, 3], report.HELD),
        (ROW, [1, 9, 2.99], report.MISSED),
        (ROW, [-1, 9, -4], report.MISSED),
        (ROW._replace(limit=1.5), [1, 9, 1], report.HELD),
        (ROW._replace(target=None), [1, 9, 1], None),
        (ROW._replace(needs="bwrap"), None, report.NOT_RUN),
    ],
)
def test_a_target_is_held_against_the_fastest_peer(row, seconds, verdict):
    assert report.line(TABLES["calling"], row, seconds)[1] == verdict


@pytest.mark.parametrize(("large", "verdict"), [(3, report.HELD), (3.1, report.MISSED)])
def test_a_target_for_growth_is_a_ceiling(large, verdict):
    row = ROW._replace(others={"small": OURS})
    assert report.line(TABLES["growth"], row, [large, 1])[1] == verdict


@pytest.mark.parametrize("work", [lambda args: job.refund(**args), lambda args: None])
def test_a_subject_that_allows_or_refuses_everything_is_not_timed(work):
    with pytest.raises(AssertionError, match="Expected"):
        next(job.refunds(work))


def test_a_row_is_measured_in_processes_and_a_failure_is_shown():
    row = Row("Work", OURS, {"read": case("gateway.read")}, rounds=1, round_seconds=0)
    assert [seconds > 0 for seconds in timing.measure(row)] == [True, True]
    with pytest.raises(timing.SubjectFailed, match="unexpected keyword argument 'colour'"):
        timing.measure(row._replace(ours=case("gateway.check", colour="red")))
