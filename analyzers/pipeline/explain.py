"""From the ranks' summaries to the Analysis, which is assembled here and nowhere else."""

from dataclasses import fields, replace

from llmprof.analysis import Analysis, Finding, Tables
from llmprof.analyzers.detail.choice import choose_detail
from llmprof.analyzers.detail.moment import explain_moment
from llmprof.analyzers.detail.parts import with_parts
from llmprof.analyzers.expect.job import ExpectOptions
from llmprof.analyzers.expect.traced import expect_of_trace
from llmprof.analyzers.findings import conclude, diagnose
from llmprof.analyzers.findings.facts import Facts
from llmprof.analyzers.findings.layout_gains import with_layout_predictions
from llmprof.analyzers.findings.uneven_work import expert_times
from llmprof.analyzers.job.model import resolve_model
from llmprof.analyzers.job.setup import Capture, describe_setup
from llmprof.analyzers.merge.speculation import describe_speculation
from llmprof.analyzers.merge.tables import merge
from llmprof.analyzers.pipeline.executors import Mapper
from llmprof.analyzers.pipeline.options import Options
from llmprof.analyzers.pipeline.ranks import SummarizedRanks, collect_detail
from llmprof.analyzers.pipeline.serving import explain_requests
from llmprof.analyzers.replay import predict
from llmprof.analyzers.requests.analysis import with_requests


def explain(capture: Capture, ranks: SummarizedRanks, given: ExpectOptions, mapper: Mapper) -> Analysis:
    options, members = given.options, capture.roster.ranks
    setup = describe_setup(capture, ranks.summaries, options)
    model = resolve_model(
        given.model, options.dtype, capture.manifest, capture.command, setup["engine_settings"]
    )
    tables, outliers = merge(ranks.summaries, members, ranks.alignment, setup)
    speculation = describe_speculation(tables, ranks.summaries, ranks.alignment, capture.files)
    tables = replace(tables, speculation=speculation)
    facts = Facts(tables, outliers, capture, ranks.summaries, ranks.unfiltered, ranks.alignment, model)
    diagnosis = diagnose(facts)
    tables, requests = with_requests(tables, capture)
    tables, diagnosis = explain_requests(tables, diagnosis, requests, capture)
    if options.only_ranks is not None:
        # The findings stay those of the whole job: a rank's waiting is explained by the others.
        step_cost = tables.step_cost
        tables, _ = merge(ranks.summaries, members, ranks.alignment, setup, options.only_ranks)
        tables, _ = with_requests(tables, capture)
        tables = replace(tables, speculation=speculation, step_cost=step_cost)

    choice = choose_detail(tables, diagnosis, members, options)
    detail = replace(choice.detail, ranks=collect_detail(ranks, choice.ranks, choice.windows, mapper))
    tables = with_parts(tables, detail)
    detail = replace(detail, server=requests.over_time(detail), experts=expert_times(facts))
    moment = None if options.at_ns is None else explain_moment(tables, detail, options.at_ns)
    expected = expect_of_trace(tables, detail, given, model)
    tables = expected.tables
    what_if = with_layout_predictions(tables, diagnosis, predict(tables, detail, diagnosis, options))
    findings = conclude(tables, diagnosis, expected, what_if)
    if capture.counters:
        tables, findings = _with_counters(tables, findings, capture, options)

    tables = _with_straggler(tables, findings)
    measured = {field.name: getattr(tables, field.name) for field in fields(Tables)}
    return Analysis(
        **measured,
        findings=findings,
        what_if=what_if,
        expectation=expected.document,
        moment=moment,
        _detail=detail,
    )


def _with_counters(
    tables: Tables, findings: list[Finding], capture: Capture, options: Options
) -> tuple[Tables, list[Finding]]:
    """The user asked about these kernels, so they follow the verdict and the warnings."""
    from llmprof.analyzers.counters.table import counter_findings, with_counters

    tables = with_counters(tables, capture.counters, options.nsys)
    ahead = max(sum(finding.severity != "info" for finding in findings), 1)
    return tables, [*findings[:ahead], *counter_findings(tables), *findings[ahead:]]


def _with_straggler(tables: Tables, findings: list[Finding]) -> Tables:
    """The summary of the collectives repeats the rank of the costliest `straggler` finding."""
    summary = tables.collective_summary.copy()
    summary["straggler"] = next((finding.ranks[0] for finding in findings if finding.id == "straggler"), None)
    return replace(tables, collective_summary=summary)
