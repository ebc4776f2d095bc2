"""A few of the wide scorecard's jobs. scripts/wide_scorecard scores thousands."""

import re
from dataclasses import replace

import pytest
from msgspec import structs

import llmprof
from benchmarks.generated.cases import make_case
from benchmarks.generated.score import judge, score_seed

# The seeds left out draw jobs of dozens of ranks, which take long to simulate.
SEEDS = [seed for seed in range(24) if seed not in (9, 11, 13)]
ONCE_WRONG = {
    "a merged file of two hosts whose clocks differ": 2030,
    "a wait for requests before a step that is inferred as mixed": 2149,
    "a GPU with experts that is slow in one phase": 1_000_317,
    "a late rank whose peer lost kernels": 1_000_035,
    "a stall on a rank that lost kernels": 1_000_378,
    "a rank whose mended reductions match nobody's": 1_000_145,
    "launch-bound ranks that take turns at being late": 1_000_258,
    "kernels that stage the KV cache, beside attention": 1_000_318,
    "unnamed reductions inside an expert-parallel group": 1_000_526,
    "one rank launches the exchanges that its peers replay": 1_000_535,
    "replicas on different devices that run one after the other": 2_000_001,
    "a rank that lost most of its reductions": 3_000_038,
    "a compilation after a far longer cold start": 2_000_931,
    "one delay that lengthens two steps, after a cold start": 2_000_841,
    "two ranks launch the exchanges that their peers replay": 2_000_602,
    "a slow replica whose batches are a little smaller": 2_000_150,
    "one slow replica beside one peer": 2_000_604,
    "a prompt after a wait for requests stalls nobody": 2_000_218,
    "inferred steps that lost kernels are no outliers": 2_000_307,
    "the next step's inputs come after the last sync": 2_000_361,
    "graphs give back more than the launches cost": 2_000_404,
    "a slow replica whose batches no peer has": 5_000_265,
    "two replicas whose bursts have a like rhythm": 5_000_407,
}


@pytest.mark.parametrize("seed", [*SEEDS, *ONCE_WRONG.values()], ids=[*map(str, SEEDS), *ONCE_WRONG])
def test_the_right_finding_leads(seed):
    assert score_seed(seed).problem is None


def test_a_slow_replica_s_cost_has_its_prefills_too():
    assert abs(score_seed(2_000_572).cost_error) < 0.1


def test_the_judge_refuses_another_job_s_analysis(tmp_path):
    assert judge(make_case(2030), llmprof.analyze(make_case(2149).write(tmp_path))).confident


def test_a_wrong_layout_of_unlike_replicas_is_confidently_wrong(tmp_path):
    case = make_case(5_000_407)
    analysis = llmprof.analyze(case.write(tmp_path))
    first, *others = analysis.layout.replicas
    layout = structs.replace(analysis.layout, tp=None, replicas=[structs.replace(first, tp=5), *others])
    assert judge(case, replace(analysis, layout=layout)).confident


def test_a_rank_with_lost_kernels_is_in_neither_side_of_a_share(tmp_path):
    findings = llmprof.analyze(make_case(2109).write(tmp_path)).findings
    (title,) = (finding.title for finding in findings if finding.id == "waiting-for-requests")
    assert 50 < int(re.search(r"(\d+)%", title)[1]) < 100
