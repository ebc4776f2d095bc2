"""Deployments of several replicas, and of pools."""

import json
import re
import sqlite3
from contextlib import closing

import numpy as np
import pytest

import llmprof
from llmprof.analyzers.diff.compare import compare
from llmprof.analyzers.merge.pairing import pair_up
from llmprof.cli.diff_sides import read_side
from llmprof.reports.diff_text import diff_text
from llmprof.reports.outputs import write_outputs
from tests.analysis.support import (
    DECODE,
    GEMM,
    PREFILL,
    analyze,
    decoder,
    finding,
    ids,
    move_clock,
    step,
    tensor_parallel,
)
from tests.builder import Trace


def replica(number, size=2, start_us=0, **options):
    """A job that was started by itself, so its ranks count from 0."""
    traces = (
        tensor_parallel(size, seed=number, **options)
        if size > 1
        else [decoder(options.get("steps", 10), 0, 1)]
    )
    for trace in traces:
        move_clock(trace, start_us)
        for event in trace.events:
            if event["pid"] == trace.pid:
                event["pid"] = event["tid"] = trace.pid + 10 * number
    return traces


def servers(speeds_us, steps=20, marker=DECODE, name=GEMM):
    traces = [Trace(rank, len(speeds_us)) for rank in range(len(speeds_us))]
    for trace, us in zip(traces, speeds_us, strict=True):
        for index in range(steps):
            with trace.range(marker):
                trace.kernel(GEMM, 1000 + index % 3)
                trace.kernel(name, us)
                trace.sync()
    return traces


def ranks_of(analysis):
    pids = analysis.ranks.groupby("replica")["pid"].agg(sorted).tolist()
    assert analysis.ranks["rank"].is_unique
    return sorted(pids)


def test_ranks_that_repeat_are_replicas_of_one_healthy_deployment(tmp_path):
    analysis = analyze(tmp_path, *replica(0, steps=10), *replica(1, start_us=700, steps=25))
    assert ranks_of(analysis) == [[100, 101], [110, 111]]
    assert ids(analysis) == ["healthy", "work-is-split"]
    assert (analysis.layout.tp, analysis.layout.dp, analysis.layout.describe()) == (2, 2, "2 replicas × TP 2")
    assert analysis.phases_by_replica["count"].tolist() == [10, 25]
    assert analysis.phases["count"].item() == 35
    assert analysis.steps.groupby("replica")["index"].min().tolist() == [0, 0]


def test_replicas_that_run_in_step_by_chance_are_still_told_apart(tmp_path):
    analysis = analyze(tmp_path, *replica(0), *replica(1), *replica(2))
    assert ranks_of(analysis) == [[100, 101], [110, 111], [120, 121]]


def test_replicas_may_differ_in_size(tmp_path):
    analysis = analyze(
        tmp_path, *replica(0, 4), *replica(1, 2, 300, kernel_us=lambda _: 1000), *replica(2, 1)
    )
    assert ranks_of(analysis) == [[100, 101, 102, 103], [110, 111], [120]]
    assert ids(analysis) == ["healthy", "work-is-split"]
    assert (analysis.layout.tp, analysis.layout.dp, analysis.setup["world_size"]) == (None, 3, 7)
    assert sorted(analysis.replicas["tp"]) == [1, 2, 4]


def test_a_replica_may_start_after_another_has_stopped(tmp_path):
    analysis = analyze(tmp_path, *replica(0, 1, steps=5), *replica(1, 1, steps=40), *replica(2, 1, 50_000))
    assert ids(analysis) == ["healthy"]


@pytest.mark.parametrize("sizes", [(2, 2), (4, 2), (1, 2)])
def test_runs_with_a_pause_between_them_are_refused(tmp_path, sizes):
    with pytest.raises(llmprof.LlmprofError, match="come from different runs"):
        analyze(tmp_path, *replica(0, sizes[0]), *replica(1, sizes[1], start_us=5e6))


def test_a_rank_that_one_replica_lacks_is_missing(tmp_path):
    analysis = analyze(tmp_path, *replica(0), *replica(1, start_us=700)[:1])
    found = finding(analysis, "missing-ranks")
    assert "lacks its own rank 1" in found.evidence
    assert analysis.ranks.loc[analysis.ranks["replica"] == found.replica, "pid"].tolist() == [110]


def test_a_straggler_is_found_in_its_own_replica_and_replayed_there(tmp_path):
    late = replica(1, start_us=700, before_step=lambda trace, _: trace.wait(900 * trace.rank))
    analysis = analyze(tmp_path, *replica(0), *late, *replica(2, start_us=1300))
    found = finding(analysis, "straggler")
    assert analysis.ranks.set_index("rank").loc[found.ranks, ["pid", "replica"]].values.tolist() == [
        [111, found.replica]
    ]
    assert found.title.startswith(f"Replica {found.replica}: Rank {found.ranks[0]} is late")
    assert found.cost_ns == pytest.approx(9 * 900_000, rel=0.05)
    assert re.search(r"takes 2.1\d ms instead of 3.0\d ms", found.advice)


def test_a_stall_in_one_replica_is_not_averaged_away(tmp_path):
    traces = [Trace(rank, 3) for rank in range(3)]
    for trace in traces:
        for index in range(12):
            trace.wait(50_000 * ((trace.rank, index) == (2, 7)))
            step(trace)
    analysis = analyze(tmp_path, *traces)
    found = finding(analysis, "outlier-step")
    assert (found.replica, found.step, found.ranks) == (2, 7, [2])
    assert analysis.steps.loc[analysis.steps["outlier"], ["replica", "index"]].values.tolist() == [[2, 7]]


@pytest.mark.parametrize("replicas", [3, 20])
def test_what_all_replicas_suffer_is_said_once(tmp_path, replicas):
    traces = [Trace(rank, replicas) for rank in range(replicas)]
    for trace in traces:
        for _ in range(8):
            trace.wait(1000)
            step(trace)
    found = finding(analyze(tmp_path, *traces), "host-bound")
    assert len(found.ranks) == min(replicas, 16)
    assert ("of the 16 that were judged among 20" in found.evidence) == (replicas == 20)


@pytest.mark.parametrize(
    ("speeds_us", "slow"), [((1000, 1500, 1000), 1), ((3000, 1000), 0), ((500,) * 6 + (900,), 6)]
)
def test_a_slow_replica_is_named_with_its_cost(tmp_path, speeds_us, slow):
    lead = analyze(tmp_path, *servers(speeds_us)).findings[0]
    assert (lead.id, lead.replica, lead.ranks) == ("slow-replica", slow, [slow])
    assert lead.cost_ns == pytest.approx(20 * (max(speeds_us) - min(speeds_us)) * 1000, rel=0.01)


def test_a_replica_with_more_work_is_not_slow(tmp_path):
    larger = servers((1000, 1000, 3000), marker="llmprof.step phase=decode batch=64 tokens=64")[2]
    assert ids(analyze(tmp_path, *servers((1000, 1000, 1000))[:2], larger)) == ["dp-imbalance"]
    assert ids(analyze(tmp_path, *servers((500, 500, 3000), name="flash_fwd_splitkv_kernel"))) == ["healthy"]


@pytest.mark.parametrize(
    ("batches", "speeds_us", "slow"),
    [
        ((6, 9), (1000, 4500), 1),
        ((24, 40), (4000, 1000), 0),
        ((32, 32, 32, 52), (1000, 1000, 1000, 3500), 3),
        ((6, 9), (1000, 3000), None),  # within what half as many requests again may cost
        ((4, 4, 64), (1000, 1000, 50_000), None),  # too far apart to compare
    ],
)
def test_a_slow_replica_is_found_whose_batches_differ_from_its_peers(tmp_path, batches, speeds_us, slow):
    traces = [
        servers(speeds_us, marker=f"llmprof.step phase=decode batch={batch} tokens={batch}")[rank]
        for rank, batch in enumerate(batches)
    ]
    found = [f for f in analyze(tmp_path, *traces).findings if f.id == "slow-replica"]
    assert [f.ranks for f in found] == ([] if slow is None else [[slow]])
    if slow is not None:
        assert f"step of {batches[slow]} tokens" in found[0].evidence
        assert f"like replicas at {batches[slow - 1]} tokens" in found[0].evidence


@pytest.mark.parametrize(("steps", "are_partners"), [(6, False), (8, False), (30, True)])
def test_a_few_like_steps_at_another_time_do_not_make_partners(steps, are_partners):
    """One replica's second burst of requests has the rhythm of another's first."""
    rng = np.random.default_rng(steps)
    before, shared, after = (rng.integers(2_000_000, 4_000_000, steps) for _ in range(3))
    ours, theirs = np.cumsum([*before, *shared]), np.cumsum([*shared, *after]) + 3_000_000_000
    pairing = pair_up((ours - 20_000, ours), (theirs - 20_000, theirs), None)
    assert (pairing is not None) == are_partners


def test_pools_are_told_from_their_phases_and_stored(tmp_path):
    traces = [servers((9000,) * 3, 5, PREFILL)[0], *servers((500,) * 3, 60)[1:]]
    analysis = analyze(tmp_path / "traces", *traces)
    assert (ids(analysis), analysis.layout.describe()) == (
        ["healthy", "split-pools"],
        "1 prefill replica + 2 decode replicas",
    )
    write_outputs(analysis, tmp_path / "out")
    stored = json.loads((tmp_path / "out" / "analysis.json").read_text())["layout"]
    pools = [(0, [0], "prefill"), (1, [1], "decode"), (2, [2], "decode")]
    assert [(row["index"], row["ranks"], row["pool"]) for row in stored["replicas"]] == pools
    with closing(sqlite3.connect(tmp_path / "out" / "analysis.sqlite")) as database:
        assert database.execute('select "index", pool from replicas').fetchall() == [
            (i, p) for i, _, p in pools
        ]
    assert llmprof.load(tmp_path / "out").layout == analysis.layout


def diff(tmp_path, before, after, limit=10):
    for name, traces in (("before", before), ("after", after)):
        analyze(tmp_path / name, *traces)
    return compare(read_side(tmp_path / "before"), read_side(tmp_path / "after"), limit)


def test_one_slower_replica_of_eight_fails_the_gate(tmp_path):
    document = diff(tmp_path, servers((1000,) * 8), servers((1000,) * 5 + (1600, 1000, 1000)))
    assert (document["verdict"], document["replica"], document["gate"]["passed"]) == ("slower", 5, False)
    assert document["causes"][0]["delta_ns"] == pytest.approx(600_000, rel=0.01)
    assert "decode step of replica 5" in document["summary"] and "decode, replica 5" in diff_text(document)


def test_replicas_that_all_slow_down_are_one_change(tmp_path):
    document = diff(tmp_path, servers((1000,) * 3), servers((1600,) * 3))
    assert (document["verdict"], document["replica"]) == ("slower", None)


def test_more_replicas_at_the_same_speed_are_no_change(tmp_path):
    document = diff(tmp_path, servers((1000,) * 2), servers((1000,) * 3))
    assert (document["verdict"], document["gate"]["passed"]) == ("same", True)
    assert "The sides have 2 and 3 replicas" in " ".join(document["notes"])


def test_the_planted_slow_replica(shared_cases):
    before, after = (read_side(shared_cases / "replicas" / side) for side in ("before", "after"))
    assert (ids(before.analysis), ids(after.analysis)) == (["healthy"], ["slow-replica"])
    assert after.analysis.findings[0].ranks == [3]
    assert not compare(before, after, 10)["gate"]["passed"]


def test_the_planted_pools(shared_cases):
    before, after = (read_side(shared_cases / "split-pools" / side) for side in ("before", "after"))
    assert (ids(after.analysis), after.analysis.replicas["pool"].tolist()) == (
        ["healthy", "split-pools"],
        ["prefill", "decode"],
    )
    changes = {row["phase"]: row["change"] for row in compare(before, after)["phases"]}
    assert changes == pytest.approx({"prefill": 0, "decode": 0.95}, abs=0.01)
