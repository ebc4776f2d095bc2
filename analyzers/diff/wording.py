"""The sentences of a diff."""

from collections.abc import Iterator
from typing import Any

from llmprof.analyzers.diff.parts import part_sentence
from llmprof.analyzers.diff.side import Side
from llmprof.diff_words import WHOLE_TRACE, cause_phrase
from llmprof.units import count, duration, percent, signed_percent

Row = dict[str, Any]

# Beyond this ratio, attention over a longer context changes the step by itself.
CONTEXT_RATIO = 1.25
# A slowdown this large belongs in the summary, even from a single step.
ALARMING_CHANGE = 0.5
# Steps that only one side has belong in the summary when they take this share of its time.
NOTABLE_SHARE = 0.05
# As a share of wall time. Threads that hand work to each other differ by less between runs.
CONTENTION_CHANGE = 0.2


def _subject(row: Row) -> str:
    kind = {WHOLE_TRACE: "trace", "all": "step", "unknown": "step"}.get(row["phase"], f"{row['phase']} step")
    whose = "" if row["replica"] is None else f" of replica {row['replica']}"
    return "the whole trace" if kind == "trace" else f"the {row['basis']} {kind}{whose}"


def _change(row: Row) -> str:
    if row["change_low"] is None:
        return signed_percent(row["change"])
    change, low, high = (signed_percent(row[key]) for key in ("change", "change_low", "change_high"))
    return f"{change} (95% interval {low} to {high})"


def summary(lead: Row, phases: list[Row], deciding: list[Row]) -> str:
    doubts = (
        f" {_subject(row).capitalize()} changed by {signed_percent(row['change'])}, on evidence too weak to judge."
        for row in phases
        if row not in deciding and row["change"] > ALARMING_CHANGE
    )
    return _verdict(lead) + "".join(doubts)


def beyond_the_verdict(lead: Row, tails: list[Row], unmatched: list[Row]) -> str:
    """Sentences on what changed much, and is in no typical step."""
    sentences = [
        f" Only the {row['side']} side has {_steps(row)}{' of such sizes' * (row['lacks'] == 'size')}, "
        f"with {percent(row['share'])} of its time: not compared."
        for row in unmatched
        if row["share"] >= NOTABLE_SHARE
    ]
    tail = max(tails, key=lambda row: row["after_p99_ns"] / row["before_p99_ns"], default=None)
    if (
        tail
        and tail["after_p99_ns"] > (1 + ALARMING_CHANGE) * max(1 + lead["change"], 1) * tail["before_p99_ns"]
    ):
        steps = "all steps" if tail["phase"] in ("all", "unknown") else f"{tail['phase']} steps"
        sentences.append(
            f" The p99 of {steps} rose from {duration(tail['before_p99_ns'])} to {duration(tail['after_p99_ns'])}."
        )
    return "".join(sentences)


def _steps(row: Row) -> str:
    return count(row["steps"], "step" if row["phase"] == "unknown" else f"{row['phase']} step")


def _verdict(row: Row) -> str:
    times = f"from {duration(row['before_ns'])} to {duration(row['after_ns'])}, {_change(row)}"
    if row["verdict"] == "same":
        return f"Same, within noise: {_subject(row)} went {times}."
    slower = row["verdict"] == "slower"
    sentence = f"{row['verdict'].capitalize()}: {_subject(row)} went {times}."
    first = next((cause for cause in row["causes"] if (cause["delta_ns"] > 0) == slower), None)
    if first is None or first["kind"] == "other":
        return sentence
    cause = f"The largest cause is {cause_phrase(first)}, with {duration(abs(first['delta_ns']))}."
    return f"{sentence} {cause}{part_sentence(row)}"


def gate_reason(row: Row | None, passed: bool, limit_percent: float) -> str:
    limit = f"the limit of {limit_percent:g}%"
    if row is None:
        return "The sides cannot be compared."
    measured = f"{_subject(row).capitalize()} changed by {_change(row)}"
    if not passed:
        return f"{measured}: over {limit}."
    if row["change"] * 100 > limit_percent:
        return f"{measured}: too noisy to be surely over {limit}. Capture more steps."
    return f"{measured}: within {limit}."


def _phase_notes(before: Side, after: Side, row: Row, decides: bool) -> Iterator[str]:
    phase = row["phase"]
    if phase == "all":
        old, new = (", ".join(side.steps["phase"].value_counts().index) for side in (before, after))
        yield f"The sides share no phase that stands for both ({old} against {new}), so the median step is compared."
    if phase == WHOLE_TRACE:
        yield "Neither side has steps, so the whole traces are compared. That is fair only if they cover the same work."
        if before.one_off_ns or after.one_off_ns:
            yield (
                "Compiling, loading and long gaps that do not recur are left out: "
                f"{duration(before.one_off_ns)} before, and {duration(after.one_off_ns)} after."
            )
        return
    label = "Steps" if phase in ("all", "unknown") else f"{phase.capitalize()} steps"
    aside = "." if decides else f", so their {signed_percent(row['change'])} is left out of the verdict."
    if row["sizes_differ"]:
        yield f"{label} have no size in common, and are not like for like{aside}"
    elif row["change_low"] is None:
        yield f"{label} are too few for an interval{aside}"
    if row["before_steps_left_out"] or row["after_steps_left_out"]:
        yield (
            f"{label} of a size that the other side lacks are left out: "
            f"{row['before_steps_left_out']:,} before and {row['after_steps_left_out']:,} after."
        )
    if row["basis"] == "mean":
        yield f"{label} are compared by their mean, since slow steps that recur moved it more than the typical step."
    if phase == "decode":
        yield from _context_note(before, after)


def _context_note(before: Side, after: Side) -> Iterator[str]:
    decodes = [
        side.steps[side.steps["phase"] == "decode"].dropna(subset=["context", "batch"])
        for side in (before, after)
    ]
    if all(map(len, decodes)):
        old, new = (float((steps["context"] / steps["batch"]).median()) for steps in decodes)
        if max(old, new) > CONTEXT_RATIO * min(old, new):
            yield f"The median context differs: {old:,.0f} tokens a sequence before, and {new:,.0f} after."


def _contention_note(before: Side, after: Side, deciding: list[Row]) -> Iterator[str]:
    shares = []
    for side in (before, after):
        workers = (side.analysis.setup["manifest"] or {}).get("workers", ())
        timed = [worker for worker in workers if worker["wall_ns"] and worker["run_queue_ns"] is not None]
        if not timed:
            return
        shares.append(sum(worker["run_queue_ns"] / worker["wall_ns"] for worker in timed) / len(timed))
    rise = shares[1] - shares[0]
    if abs(rise) > CONTENTION_CHANGE and any(row["change"] * rise > 0 for row in deciding):
        yield (
            f"A rank's threads waited for a CPU for {percent(shares[0])} of the time before, and {percent(shares[1])} "
            "after. Other load on the machine, or more threads than CPUs, may be the real difference."
        )


def notes(before: Side, after: Side, phases: list[Row], deciding: list[Row]) -> list[str]:
    found = [note for row in phases for note in _phase_notes(before, after, row, row in deciding)]
    compared = {row["phase"] for row in phases}
    for label, side in (("before", before), ("after", after)):
        for phase, steps in side.steps["phase"].value_counts().items() if "all" not in compared else ():
            if phase not in compared:
                found.append(f"Only the {label} side has {count(steps, f'{phase} step')}: not compared.")
        if side.note:
            found.append(f"The {label} side {side.note}.")
        if side.analysis.setup["filters"]:
            found.append(f"The {label} side is a stored analysis of only part of its trace.")
    sides = before.analysis, after.analysis
    old, new = (len(side.layout.replicas) for side in sides)
    if old != new:
        found.append(
            f"The sides have {old:,} and {count(new, 'replica')}, so their steps are compared all together."
        )
    differences = {
        "One side ran on a CPU and the other on a GPU.": lambda a: a._on_cpu,
        "One side traced CUDA graphs as whole blocks, so its kernels do not line up.": lambda a: a.ranks[
            "graph_ns"
        ].any(),
        "The sides were recorded by different profilers, whose overheads differ.": lambda a: tuple(
            a.setup["formats"]
        ),
    }
    found += [note for note, trait in differences.items() if trait(sides[0]) != trait(sides[1])]
    if before.names_functions != after.names_functions:
        found.append("Only one side has Python stacks, so host time is not divided by function.")
    return [*found, *_contention_note(before, after, deciding)]
