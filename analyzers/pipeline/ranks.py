"""The work on each rank: its summary, and later its detail."""

from dataclasses import dataclass, replace

import numpy as np

from llmprof.analyzers.detail.cut import DetailJob, cut_detail
from llmprof.analyzers.job.cpu_pressure import oversubscribed_hosts
from llmprof.analyzers.job.setup import Capture
from llmprof.analyzers.merge.alignment import Alignment, align, share_phases
from llmprof.analyzers.merge.late_starts import find_late_starts
from llmprof.analyzers.merge.stage_waits import waits_for_stages
from llmprof.analyzers.pipeline.executors import Mapper
from llmprof.analyzers.pipeline.options import Options
from llmprof.analyzers.rank.steps.bounds import FOREVER
from llmprof.analyzers.rank.summary import RankJob, RankSummary, Selection, summarize_rank
from llmprof.detail import RankDetail
from llmprof.errors import LlmprofError
from llmprof.forks import cores
from llmprof.trace import PHASE_NAMES
from llmprof.units import rank_list

# A large rank takes the cores that the other ranks leave free. Each thread holds its own arrays.
THREADS_FROM_OPS = 100_000
MOST_THREADS = 4


@dataclass(frozen=True)
class SummarizedRanks:
    jobs: list[RankJob]
    summaries: list[RankSummary]  # of what the filters chose
    unfiltered: list[RankSummary]
    alignment: Alignment


def summarize_ranks(capture: Capture, options: Options, mapper: Mapper) -> SummarizedRanks:
    jobs = _jobs(capture)
    if options.only_ranks is not None and not any(job.rank in options.only_ranks for job in jobs):
        raise LlmprofError(f"--rank chooses none of the captured {rank_list(job.rank for job in jobs)}")
    whole = mapper.map("Analyzing ranks", summarize_rank, jobs, options)
    if options.step_marker is not None and not any(len(summary.bounds) for summary in whole):
        raise LlmprofError(f"--step-marker {options.step_marker!r} matches no range of any rank")
    alignment = align(whole, capture.roster)
    late_starts = find_late_starts(whole, alignment.matches)
    stage_waits = waits_for_stages(alignment, whole)
    if not (share_phases(whole, alignment) or late_starts or stage_waits or options.narrows_time):
        return SummarizedRanks(jobs, whole, whole, alignment)

    # Phases, step numbers, late starts and the clock are known only now, so the ranks are summarized again.
    jobs = [
        replace(
            job,
            bounds=summary.bounds,
            selection=_selection(summary, alignment, options),
            late_start=late_starts.get(job.rank),
            stage_waits=stage_waits.get(job.rank),
        )
        for job, summary in zip(jobs, whole, strict=True)
    ]
    summaries = mapper.map("Analyzing ranks again", summarize_rank, jobs, options)
    if not any(len(summary.steps["index"]) or summary.totals["busy_ns"] for summary in summaries):
        raise LlmprofError("the filters (--steps, --phase, --start, --end) leave nothing of this trace")
    return SummarizedRanks(jobs, summaries, whole, alignment)


def collect_detail(
    ranks: SummarizedRanks,
    chosen: list[int],
    windows: list[tuple[int, int]] | None,
    mapper: Mapper,
) -> list[RankDetail]:
    alignment = ranks.alignment
    jobs = [
        DetailJob(
            job,
            summary.bounds,
            summary.collectives["op"],
            alignment.matches.ids[job.rank],
            alignment.time_shift_ns[job.rank],
            alignment.step_indices[job.rank],
            windows,
        )
        for job, summary in zip(ranks.jobs, ranks.summaries, strict=True)
        if job.rank in chosen
    ]
    if windows is None:  # a small trace, which is loaded sooner than it is handed over
        mapper = replace(mapper, input_bytes=0)
    return mapper.map("Collecting detail", cut_detail, jobs)


def _jobs(capture: Capture) -> list[RankJob]:
    roster = capture.roster
    starved = {
        pressure.host.host: pressure.starved_share for pressure in oversubscribed_hosts(capture.manifest)
    }
    origin_ns, is_engine = roster.origin_ns, roster.engine is not None
    threads = min(MOST_THREADS, cores() // max(len(roster.ranks), 1))
    return [
        RankJob(
            m.rank,
            [survey.part for survey in m.surveys],
            origin_ns,
            starved.get(m.host or "", 0),
            is_engine,
            threads=threads if sum(survey.ops for survey in m.surveys) >= THREADS_FROM_OPS else 1,
        )
        for m in roster.ranks
    ]


def _selection(summary: RankSummary, alignment: Alignment, options: Options) -> Selection | None:
    if not options.narrows_time:
        return None
    steps = None
    if options.only_steps is not None or options.only_phase is not None:
        steps = np.arange(len(summary.bounds))
        if options.only_phase is not None:
            steps = steps[summary.bounds.phase == PHASE_NAMES.index(options.only_phase)]
        if options.only_steps is not None:
            indices = alignment.step_index(summary.rank, steps).tolist()
            steps = steps[np.array([index in options.only_steps for index in indices], bool)]
    shift = alignment.time_shift_ns[summary.rank]
    start_ns = -FOREVER if options.start_ns is None else options.start_ns - shift
    return Selection(steps, start_ns, FOREVER if options.end_ns is None else options.end_ns - shift)
