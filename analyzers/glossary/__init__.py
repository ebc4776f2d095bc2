"""What a kernel does, from its name. The knowledge is in entries/*.ini."""

from dataclasses import dataclass
from functools import lru_cache

from llmprof.analyzers.glossary.names import parse
from llmprof.analyzers.glossary.table import Entry, lookup

__all__ = ["KernelInfo", "collective_kind", "describe", "layer_role"]

UNKNOWN_KERNEL = "Not in the glossary."


@dataclass(frozen=True)
class KernelInfo:
    name: str
    short_name: str
    category: str
    description: str
    library: str | None = None
    model_part: str | None = None
    hint: str | None = None  # what its presence suggests
    collective: str | None = None  # for "communication" only; "unknown" where no name tells which


@lru_cache(maxsize=65536)
def describe(name: str, operator: str | None = None) -> KernelInfo:
    """Describe a kernel, a copy or a CPU rank's operator. `operator` launched it, and is the fallback."""
    parsed = parse(name)
    launcher = parse(operator).subject if operator else ""
    own = lookup("kernels", parsed.subject)
    entry, description = own, own.get("description", UNKNOWN_KERNEL)
    if not own or own.get("vague"):
        borrowed = lookup("kernels", launcher)
        if borrowed and not borrowed.get("vague") and own.get("category", "other") == "other":
            entry = borrowed
            description = f"Known only by its operator, {operator}. {borrowed['description']}"
        elif operator and operator != name:
            description += f" Launched by {operator}."

    category = entry.get("category", "other")
    collective: Entry = {}
    if category == "communication":
        collective = (
            lookup("collectives", entry.get("collective", parsed.subject))
            or lookup("collectives", launcher)
            or {"collective": "unknown"}
        )
        description = f"{collective.get('description', '')} {description}".lstrip()
    library = lookup("libraries", parsed.subject).get("library") or own.get("library")
    return KernelInfo(
        name=name,
        short_name=parsed.short_name,
        category=category,
        description=description,
        library=library,
        model_part=entry.get("part") or collective.get("part"),
        hint=entry.get("hint"),
        collective=collective.get("collective"),
    )


def layer_role(name: str) -> str | None:
    """What a kernel does in a layer, where its category would mislead."""
    return lookup("kernels", parse(name).subject).get("role")


def collective_kind(name: str, recorded: str | None) -> str | None:
    """Which collective a kernel is. What its args `recorded` outranks its name: NCCL reuses kernels."""
    return lookup("collectives", recorded or "").get("collective") or describe(name).collective
