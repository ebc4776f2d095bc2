"""llmprof analyze."""

import os
import sys
from functools import cache, partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated

import typer
from typer import Option

from llmprof.cli.overwrites import refuse_overwrites
from llmprof.cli.values import numbers, time_ns
from llmprof.errors import LlmprofError
from llmprof.heap import keep_freed_memory
from llmprof.units import as_argument

if TYPE_CHECKING:
    from llmprof.analysis import Analysis
    from llmprof.analyzers.pipeline.options import Options
    from llmprof.reports.plain import Line

Text = str | None


def analyze(
    paths: Annotated[
        list[Path],
        typer.Argument(
            help="Trace files, folders of them, a run's folder, a request log, an .ncu-rep, or a stored analysis."
        ),
    ],
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="DIR", help="Write analysis.json, analysis.sqlite and report.html."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print analysis.json in place of the summary.")] = False,
    markdown: Annotated[
        bool, Option("--markdown", help="Print a brief of at most 4 kB, for an issue or a coding agent.")
    ] = False,
    perfetto: Annotated[
        Path | None, Option(metavar="FILE", help="Write all ranks as one Perfetto trace.")
    ] = None,
    launches: Annotated[
        bool, Option("--launches", help="Store every launch too, in the table `launches` of analysis.sqlite.")
    ] = False,
    ranks: Annotated[int | None, Option(metavar="N", help="How many ranks the job had.")] = None,
    step_marker: Annotated[Text, Option(metavar="REGEX", help="The range that marks a step.")] = None,
    ignore_markers: Annotated[
        bool, Option("--ignore-markers", help="Infer steps from the launches.")
    ] = False,
    rank: Annotated[list[str] | None, Option(metavar="LIST", help="Only these ranks: 0,2 or 0-3.")] = None,
    steps: Annotated[list[str] | None, Option(metavar="LIST", help="Only these steps: 5 or 10-19.")] = None,
    phase: Annotated[Text, Option(help="Only startup, prefill, decode, mixed or unknown steps.")] = None,
    start: Annotated[Text, Option(metavar="TIME", help="Only from this time: 12.5s or 850ms.")] = None,
    end: Annotated[Text, Option(metavar="TIME", help="Only up to this time.")] = None,
    at: Annotated[
        Text, Option(metavar="TIME", help="Explain one moment, on the Nsight window's clock.")
    ] = None,
    request: Annotated[
        Text, Option(metavar="ID", help="Tell why this request took as long as it did.")
    ] = None,
    what_if: Annotated[
        list[str] | None,
        Option(metavar="SPEC", help="Predict a change: gemm=2, lm-head=2, link=4 or without=FUNCTION."),
    ] = None,
    model: Annotated[
        Text, Option(help="Compare with this model's expected speed: a name, folder or config.json.")
    ] = None,
    gpu: Annotated[Text, Option(help="The GPU, where the trace does not name it.")] = None,
    batch: Annotated[
        int | None, Option(min=1, help="The decode batch, where the trace does not tell.")
    ] = None,
    context: Annotated[int | None, Option(min=1, help="Tokens in each request's KV cache, likewise.")] = None,
    dtype: Annotated[Text, Option(help="The weights' type, where it is not the model's own.")] = None,
    link: Annotated[Text, Option(help="The link between GPUs: pcie4, nvlink3 and so on.")] = None,
    topology: Annotated[Path | None, Option(metavar="FILE", help="The text of `nvidia-smi topo -m`.")] = None,
    peak_tflops: Annotated[float | None, Option(help="Override the GPU's dense 16-bit TFLOP/s.")] = None,
    memory_bandwidth: Annotated[float | None, Option(help="Override the GPU's memory GB/s.")] = None,
    nsys: Annotated[Path | None, Option(metavar="FILE", help="The nsys that exports a .nsys-rep.")] = None,
    scheduler: Annotated[
        Text, Option(metavar="ADDRESS", help="Run the per-rank work on this Dask cluster.")
    ] = None,
) -> None:
    """Explain traces from nsys or torch.profiler."""
    os.environ["OPENBLAS_NUM_THREADS"] = (
        "1"  # nothing here multiplies matrices, and threads take time to start
    )
    keep_freed_memory()
    from llmprof.analyzers.pipeline.options import Options

    if markdown and (as_json or request is not None or at is not None):
        raise LlmprofError("--markdown prints a brief of the whole run: leave out --json, --request and --at")
    if launches and not output:
        raise LlmprofError("--launches fills a table of analysis.sqlite: give -o DIR")
    written = (
        [output / name for name in ("analysis.json", "analysis.sqlite", "report.html")] if output else []
    )
    given = [*paths, topology, nsys, Path(model) if model else None, Path(model or ".", "config.json")]
    refuse_overwrites([*written, *filter(None, [perfetto])], given)
    options = Options(
        world_size=ranks,
        step_marker=step_marker,
        ignore_markers=ignore_markers,
        only_ranks=numbers(rank, "--rank"),
        only_steps=numbers(steps, "--steps"),
        only_phase=phase,
        start_ns=time_ns(start, "--start"),
        end_ns=time_ns(end, "--end"),
        at_ns=time_ns(at, "--at"),
        what_if=tuple(what_if or ()),
        model=model,
        gpu=gpu,
        batch=batch,
        context=context,
        dtype=dtype,
        link=link,
        topology=topology,
        peak_tflops=peak_tflops,
        memory_bandwidth=memory_bandwidth,
        nsys=nsys,
        launches=launches,
    )
    analyze_and_report(
        paths,
        output,
        options=options,
        as_json=as_json,
        perfetto=perfetto,
        scheduler=scheduler,
        request=request,
        markdown=markdown,
    )
    sys.stdout.flush()


def analyze_and_report(
    paths: list[Path],
    output: Path | None = None,
    file: IO[str] | None = None,
    options: "Options | None" = None,
    as_json: bool = False,
    perfetto: Path | None = None,
    scheduler: str | None = None,
    request: str | None = None,
    markdown: bool = False,
) -> None:
    from llmprof.analyzers.pipeline.options import Options
    from llmprof.inputs import analyze_paths
    from llmprof.reports.progress import progress_bar
    from llmprof.units import printable

    options = options or Options()
    with progress_bar() as progress:
        analysis = analyze_paths(
            paths, options, scheduler, progress, not (output or perfetto or as_json or request)
        )
        summary = cache(partial(_summary, analysis))
        replaced = None
        if output:
            _spare_stored(paths, output, analysis)
            replaced = _other_run_in(output, analysis)
        if output or perfetto:
            from llmprof.reports.outputs import write_outputs

            if progress:
                progress("Writing outputs", 0, 1)
            write_outputs(analysis, output, perfetto, None if request or as_json or markdown else summary)
    if replaced:
        print(
            printable(f"Replaced the analysis of another run in {output}: that of {replaced}."),
            file=sys.stderr,
        )
    if request is not None:
        return _print_story(analysis, request, as_json)
    if as_json:
        from llmprof.reports.json_document import analysis_json

        sys.stdout.buffer.write(analysis_json(analysis))
        return
    if markdown:
        from llmprof.reports.brief import brief

        sys.stdout.buffer.write(brief(analysis, _same_analysis(paths, options), output).encode())
        return
    from rich.console import Console

    from llmprof.reports.terminal import print_summary

    console = Console(file=file, highlight=False, markup=False, emoji=False)
    print_summary(summary(), console)
    if output:
        console.print(f"\nReport: {printable(str(output / 'report.html'))}", soft_wrap=True)


def _summary(analysis: "Analysis") -> "list[Line]":
    from llmprof.reports.terminal import summary_lines

    return summary_lines(analysis)


def _same_analysis(paths: list[Path], options: "Options") -> list[str]:
    """The arguments that give these ranks and steps again."""
    flags = {"--ranks": options.world_size, "--step-marker": options.step_marker, "--nsys": options.nsys}
    return [
        *map(as_argument, paths),
        *(f"{flag}={value}" for flag, value in flags.items() if value is not None),
        *["--ignore-markers"] * options.ignore_markers,
    ]


def _print_story(analysis: "Analysis", request: str, as_json: bool) -> None:
    from llmprof.analyzers.requests.story import tell_story
    from llmprof.reports.json_document import encode
    from llmprof.reports.story import story_text

    story = tell_story(analysis, request)
    if as_json:
        sys.stdout.buffer.write(encode(story))
    else:
        print(story_text(story))


def _other_run_in(output: Path, analysis: "Analysis") -> str | None:
    """The traces of the analysis that is in `output` now, unless they are this one's."""
    if not (output / "analysis.sqlite").is_file():
        return None
    from llmprof.reports.stored import stored_source
    from llmprof.units import count

    files, origin_ns = stored_source(output) or ([], None)
    old, new = ({Path(file).resolve() for file in each} for each in (files, analysis.setup["files"]))
    if not files or (old == new and origin_ns in (None, analysis.origin_unix_ns)):
        return None
    more = f" and {count(len(files) - 1, 'more file')}" * (len(files) > 1)
    return f"{'an earlier ' * (old == new)}{files[0]}{more}"


def _spare_stored(paths: list[Path], output: Path, analysis: "Analysis") -> None:
    """A report that is written from a stored analysis has no timeline, and must not replace one that has."""
    source = paths[0] if paths[0].is_dir() else paths[0].parent
    if analysis._is_stored and source.resolve() == output.resolve():
        raise LlmprofError(f"{output}: the stored analysis itself is there. Write the output elsewhere.")
