"""Judge an analysis against a case's right answer."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import llmprof
from benchmarks.generated.cases import Case, Recipe, make_case
from benchmarks.generated.faults import Expected

# A marker may leave the host's work for one step at the end of the step before.
STEPS_APART = 1


@dataclass(frozen=True)
class Verdict:
    problem: str | None  # None where it is right
    confident: bool = False  # it is wrong, and is a warning, an error or `healthy`
    alarm: bool = False  # a healthy job got a warning or an error that its damage does not call for
    cost_error: float | None = None
    title: str = ""


def score_seed(seed: int, recipe: Recipe | None = None) -> Verdict:
    case = make_case(seed, recipe)
    with tempfile.TemporaryDirectory() as folder:
        try:
            analysis = llmprof.analyze(case.write(Path(folder)))
        except Exception as error:  # a refusal or a crash is one wrong answer, not the end of the scorecard
            return Verdict(f"{type(error).__name__}: {error}", alarm=not case.fault.expected)
    return judge(case, analysis)


def judge(case: Case, analysis: llmprof.Analysis) -> Verdict:
    """The finding that reports the damage must be there. It is set aside, and the next one is the verdict."""
    reported_as = case.damage.reported_as
    rest = [finding for finding in analysis.findings if finding.id != reported_as]
    verdict = (_of_faulty if case.fault.expected else _of_healthy)(case, analysis, rest)
    verdict = replace(verdict, title=rest[0].title if rest else "")
    if verdict.problem is None and len(analysis.ranks) != len(case.workers):
        return replace(
            verdict, problem=f"{len(analysis.ranks)} ranks for {len(case.workers)}", confident=True
        )
    if verdict.problem is None and (misread := case.layout.misread(case.job, analysis)):
        is_stated = any(replica.tp is not None for replica in analysis.layout.replicas)
        return replace(verdict, problem=misread, confident=is_stated)
    if verdict.problem is None and reported_as and len(rest) == len(analysis.findings):
        return replace(verdict, problem=f"no {reported_as}")
    return verdict


def _of_healthy(case: Case, analysis: llmprof.Analysis, findings: list[llmprof.Finding]) -> Verdict:
    alarms = [finding.id for finding in findings if finding.severity != "info"]
    return Verdict(f"{alarms[0]} on a healthy job", confident=True, alarm=True) if alarms else Verdict(None)


def _of_faulty(case: Case, analysis: llmprof.Analysis, findings: list[llmprof.Finding]) -> Verdict:
    expected = case.fault.expected
    if not findings or findings[0].severity == "info":
        called_healthy = any(finding.id == "healthy" for finding in analysis.findings[:1])
        excused = case.damage.hides_the_fault and not called_healthy
        return Verdict(
            None if excused else f"{findings[0].id if findings else 'nothing'} leads", called_healthy
        )
    mismatches = [_mismatch(want, findings[0], case, analysis) for want in expected]
    if all(mismatches):
        return Verdict(mismatches[0], confident=True)
    absent = [want for want in expected if all(_mismatch(want, found, case, analysis) for found in findings)]
    if absent and not case.damage.hides_the_fault:
        return Verdict(f"no {absent[0].id} in {absent[0].phase}")
    cost_ns = sum(finding.cost_ns or 0 for finding in findings if finding.id == findings[0].id)
    return Verdict(None, cost_error=cost_ns / case.cost_ns - 1)


def _mismatch(want: Expected, finding: llmprof.Finding, case: Case, analysis: llmprof.Analysis) -> str | None:
    if finding.id not in (want.id, want.or_id):
        return f"{finding.id} leads"
    if want.workers is not None:
        # The analysis may number the ranks in its own way, so they are known by their pids.
        named = analysis.ranks.loc[analysis.ranks["rank"].isin(finding.ranks), "pid"]
        if set(named.tolist()) != {case.workers[index].process.pid for index in want.workers}:
            return f"{finding.id} names other ranks"
    if want.phase is not None and finding.phase != want.phase:
        return f"{finding.id} names another phase"
    if want.step is not None and (finding.step is None or abs(finding.step - want.step) > STEPS_APART):
        return f"{finding.id} names another step"
    if want.function is not None and want.function not in (finding.function or ""):
        return f"{finding.id} names another function"
    return None
