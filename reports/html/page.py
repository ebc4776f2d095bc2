"""Templates, and the assets that make a page self-contained."""

import base64
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jinja2

from llmprof import units
from llmprof.cache import cache_folder
from llmprof.diff_words import phase_label
from llmprof.reports.html.packing import compressed
from llmprof.version import __version__

_HERE = Path(__file__).parent


def _import_map() -> dict[str, Any]:
    """Each file of js/ as a data URL, so that browsers load the modules with no bundler."""
    imports = {}
    for path in sorted((_HERE / "js").rglob("*.js")):
        name = f"report/{path.relative_to(_HERE / 'js').as_posix()}"
        source = path.read_bytes() + f"\n//# sourceURL={name}".encode()
        imports[name] = "data:text/javascript;base64," + base64.b64encode(source).decode()
    return {"imports": imports}


def _plotly() -> str:
    package = find_spec("plotly")  # importing it would take longer than all the rest of this
    assert package and package.origin
    return compressed((Path(package.origin).parent / "package_data" / "plotly.min.js").read_bytes())


def _styles() -> str:
    return "".join(path.read_text("utf-8") for path in sorted((_HERE / "css").glob("*.css")))


def _signed(number: str) -> str:
    return number.replace("-", "−") if number.startswith("-") else f"+{number}"


class _CompiledTemplates(jinja2.FileSystemBytecodeCache):
    """Compiling the templates takes longer than the rest of a small report. A cache that fails costs only that."""

    def dump_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        with suppress(OSError):
            Path(self.directory).mkdir(mode=0o700, parents=True, exist_ok=True)
            super().dump_bytecode(bucket)

    def load_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        with suppress(OSError):
            super().load_bytecode(bucket)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        bytecode_cache=_CompiledTemplates(str(cache_folder() / f"templates-{__version__}")),
        optimized=False,  # a template runs once, so compiling it is most of its cost
    )
    environment.filters.update(
        duration=units.duration,
        size=units.size,
        percent=units.percent,
        signed_percent=units.signed_percent,
        counted=units.count,
        rank_list=units.rank_list,
        signed=_signed,
        phase_label=phase_label,
    )
    environment.globals.update(version=__version__, import_map=_import_map, plotly=_plotly, styles=_styles)
    return environment


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)
