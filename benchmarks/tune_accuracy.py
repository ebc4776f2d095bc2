"""`llmprof tune` against real runs: record once, predict, then run each change. scripts/check_tune runs it."""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from dataclasses import fields
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import LLMPROF
from benchmarks.streaming import Call, captured_server, send
from llmprof.analyzers.readers.serving import read_serving
from llmprof.analyzers.tune.calibrate import Was
from llmprof.analyzers.tune.recorded_steps import step_sizes
from llmprof.analyzers.tune.simulate import Settings
from llmprof.analyzers.tune.source import load_baseline
from llmprof.reports.plain import table
from llmprof.units import duration, percent, signed_percent

FIGURES = (("ttft", 50), ("ttft", 90), ("itl", 99))
TOLERANCE = 0.15
# A change is clear when all its runs lie on one side of all the unchanged ones, and its median moves this far.
CLEAR = 0.2
# The targets of the search, as multiples of the recorded p99: the streams must get smoother.
TARGETS = {"ttft": 3.0, "itl": 0.7}
BURSTINESS = 0.25  # as in `vllm bench serve`. Bursts reach the limits without a load near the capacity.
Run = dict[str, Any]


def load(options: argparse.Namespace, factor: float = 1) -> list[Call]:
    """Bursts, and skewed prompt lengths. The tokens are new each time, so that no prefix is cached."""
    draw, calls, at_s = random.Random(options.seed), [], 0.0
    for number in range(options.requests):
        length = min(max(round(draw.lognormvariate(5.5, 0.7)), 16), 900)
        prompt = random.choices(range(10, 200), k=length)
        calls.append(Call(f"request{number}", prompt, draw.randint(32, 96), at_s))
        at_s += draw.gammavariate(BURSTINESS, 1 / BURSTINESS) / (options.rate * factor)
    return calls


def run(
    options: argparse.Namespace, name: str, flags: list[str], factor: float = 1, pauses: bool = False
) -> list[Run]:
    """What a client saw in each repeat, on a server of its own. A case that has been run is not run again."""
    result = options.output / f"{name}.json"
    if not result.exists():
        if options.at_most == 0:
            sys.exit("Not all cases have run. Give the same command again.")
        options.at_most -= 1
        command, runs = [*options.server, *flags], []
        with captured_server(command, options.output / name, ["--backend", "light"]) as port:
            send(port, options.model, [Call("warm-up", random.choices(range(10, 200), k=250), 16)])
            for repeat in range(options.repeats):
                began = time.monotonic()
                send(port, options.model, calls := load(options, factor))
                runs.append(_seen(calls))
                if pauses and repeat + 1 < options.repeats:
                    time.sleep(time.monotonic() - began)
        result.write_text(json.dumps(runs))
    return list(json.loads(result.read_text()))


def _seen(calls: list[Call]) -> Run:
    waits = {
        "ttft": np.array([call.ttft_ns for call in calls]),
        "itl": np.concatenate([np.diff(call.token_ns) for call in calls]),
    }
    figures = {name: {f"p{p}_ns": np.percentile(ns, p) for p in (50, 90, 99)} for name, ns in waits.items()}
    return figures | {"load_average": os.getloadavg()[0]}


def tune(options: argparse.Namespace, *arguments: object) -> Any:
    command = [*LLMPROF, "tune", options.output / "recorded", "--json", *arguments]
    document = json.loads(subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True).stdout)
    if document["withheld"]:
        sys.exit(f"FAILED: {document['withheld']}")
    return document


def at_its_speed(options: argparse.Namespace, case: str, settings: Any) -> tuple[float, Any]:
    """How much longer a case's decode steps took than the recording's, and the prediction with that known.

    A shared host's speed drifts, and this tells that from the errors of `tune`. It is no part of the verdict.
    """
    baseline = load_baseline(options.output / "recorded", Was())
    serving = read_serving((options.output / case).rglob("*.light"))
    assert serving is not None
    sizes, whole = step_sizes(serving)
    steps, cost = sizes.take(whole & ~sizes.has_prompt), baseline.fit.cost
    drift = steps.ns.sum() / sum(map(cost.of, steps.sequences.tolist(), steps.context.tolist()))
    asked = Settings(**{field.name: settings[field.name] for field in fields(Settings)})
    return drift, baseline.slowed(drift).predict(asked).figures


def _values(runs: list[Run], name: str, percentile: int) -> np.ndarray:
    return np.array([run[name][f"p{percentile}_ns"] for run in runs])


def check_changes(options: argparse.Namespace, base: Any) -> bool:
    was = base["was"]
    changes = {
        "unchanged": (),
        "quarter-budget": ("--max-batched-tokens", was["max_batched_tokens"] // 4),
        "half-sequences": ("--max-seqs", was["max_seqs"] // 2),
        "half-cache": ("--kv-tokens", was["kv_tokens"] // 2),
        "rate-1.5": ("--rate", 1.5),
    }
    asked = {case: tune(options, *change) for case, change in changes.items()}
    runs = {
        case: run(options, case, own["settings"]["flags"], own["settings"]["rate"])
        for case, own in asked.items()
    }
    drifts = {case: at_its_speed(options, case, own["settings"]) for case, own in asked.items()}
    rows, errors, signs = [], {figure: [] for figure in FIGURES}, []
    for case, figure in product(changes, FIGURES):
        seen, before = _values(runs[case], *figure), _values(runs["unchanged"], *figure)
        drift, rescaled = drifts[case]
        *predicted, unchanged = _values([asked[case]["predicted"], rescaled, base["predicted"]], *figure)
        real, sign = np.median(seen), ""
        apart = seen.min() > before.max() or seen.max() < before.min()
        if apart and abs(real / np.median(before) - 1) >= CLEAR:
            signs.append((predicted[0] - unchanged) * (real - np.median(before)) > 0)
            sign = "right" if signs[-1] else "WRONG"
        off = np.divide(predicted, real) - 1
        errors[figure] += [np.abs(off)] * (case != "unchanged")
        cells = [
            duration(predicted[0]),
            duration(real),
            signed_percent(off[0]),
            percent(np.ptp(seen) / real),
            sign,
        ]
        rows.append(
            [case, "{} p{}".format(*figure), *cells, signed_percent(drift - 1), signed_percent(off[1])]
        )
    header = [
        "case",
        "figure",
        "predicted",
        "median run",
        "error",
        "range",
        "sign",
        "drift",
        "error without it",
    ]
    print(table(header, rows, 2))
    medians = {figure: np.median(own, axis=0) for figure, own in errors.items()}
    for figure, (plain, rescaled) in medians.items():
        print(
            "{} p{}:".format(*figure),
            f"median error {percent(plain)}; without the drift, {percent(rescaled)}",
        )
    loads = [one["load_average"] for own in runs.values() for one in own]
    print(f"Load average {min(loads):.1f} to {max(loads):.1f}, on {os.cpu_count()} cores.")
    return all(signs) and all(plain <= TOLERANCE for plain, _ in medians.values())


def check_recommendation(options: argparse.Namespace, base: Any) -> bool:
    targets = {name: round(base["measured"][name]["p99_ns"] * factor) for name, factor in TARGETS.items()}
    found = tune(options, *(f"--{name}={ns}ns" for name, ns in targets.items()))
    # Two replicas on one host would slow each other, so the highest load of one stands in for them.
    best = found["recommended"] if found["replicas_needed"] == 1 else found["highest_rate"]
    if best is None:
        sys.exit(f"FAILED: nothing is recommended. {found['obstacle']}")
    runs = run(
        options, f"recommended{''.join(best['flags'])}-{best['rate']:.2f}", best["flags"], best["rate"]
    )
    print(f"Recommended: {' '.join(best['flags'])}, at {best['rate']:.2f} times the rate")
    for name, ns in targets.items():
        seen = ", ".join(map(duration, _values(runs, name, 99)))
        print(
            f"{name} p99: target {duration(ns)}, predicted {duration(best['predicted'][name]['p99_ns'])}, ran {seen}"
        )
    return all(np.median(_values(runs, name, 99)) <= ns for name, ns in targets.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="The name that the server knows it by.")
    parser.add_argument(
        "--rate", type=float, required=True, help="Requests a second: under half of what it can serve."
    )
    parser.add_argument("--requests", type=int, default=60)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=1, help="Of the arrivals and lengths.")
    parser.add_argument("--at-most", type=int, default=-1, help="Start only this many servers now.")
    parser.add_argument("-o", "--output", type=Path, required=True, help="Keeps each case's run.")
    parser.add_argument("server", nargs="+", help="Its command, with no --port.")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    # Real repeats never overlap. Simulated at a higher rate, recorded ones would without a pause.
    run(options, "recorded", [], pauses=True)
    base = tune(options)
    print(f"The unchanged simulation is {percent(base['fit_error'])} off its recording.")
    results = [check(options, base) for check in (check_changes, check_recommendation)]
    sys.exit(0 if all(results) else "FAILED")


if __name__ == "__main__":
    main()
