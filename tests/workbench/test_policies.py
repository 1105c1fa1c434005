"""Every ready policy, as it is shipped and from another folder."""

import pytest

from tests.support import ROOT
from tests.workbench.bench import bench as bench

POLICIES = sorted((ROOT / "policies").glob("*.yaml"))
each_policy = pytest.mark.parametrize("policy", POLICIES, ids=lambda path: path.stem)


@each_policy
def test_it_passes_check(bench, policy, monkeypatch):
    monkeypatch.setenv("TZ", "UTC")  # the assistant grants it
    done = bench.run("check", policy, "--json")
    # The definitions of other people's servers are theirs to tighten.
    tolerated = {"weak-definition"} if policy.stem.startswith("mcp-") else set()
    assert done.code == 0 and [one for one in done.objects if one["kind"] not in tolerated] == []


@each_policy
def test_its_tests_pass_and_reach_every_rule(bench, policy):
    done = bench.run("test", policy, "--strict")
    assert (done.code, done.err) == (0, ""), done.out
