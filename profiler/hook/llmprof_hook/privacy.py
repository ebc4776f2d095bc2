"""Keep secrets out of what a run stores."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence

from .environment import ALLOWED

HIDDEN = "***"
# By whole word, so that --tokenizer and --eos-token-id stay readable.
_SECRET_NAME = re.compile(
    r"(?:^|[-_.])(?:(?:api|access|auth|hf)?keys?|(?:api|access|auth|hf)?token|pass(?:wd|phrase)?s?|creds?"
    r"|(?:api|access|auth|hf|bearer|refresh|session)[-_.]?tokens|credentials?|auth|authorization|cookies?|signature|sig"
    r"|pat)$|.[-_.]pwd$|^-+pwd$|secret|password",
    re.IGNORECASE,
)
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_VALUE = r"""("[^"]*"|'[^']*'|\[[^\]]*\]|[^\s"',}]+)"""
# Inside one argument, such as a shell line, JSON, YAML or a header. The last group is the value.
_NAMED_VALUE = re.compile(r"""(?<![\w.-])([\w.-]+)(?=(=|\\?["']?\s*:\s*\\?|\s+)""" + _VALUE + ")")
_IN_URL = re.compile(r"[?&]([\w.-]+)=([^\s\"'&#]+)")
# As the arguments of a call, which ends in a bracket, these are everyday words.
_IN_CODE = re.compile(r"[(,]\s*(?:keys?|tokens)=(?=[^;&|]*\))")
_SCHEMES = r"(?:Bearer|Basic|Token|Digest|ApiKey)"
_BARE_SECRET = re.compile(
    r"://[^\s/@]*?([^\s/@:]+)@|\b((?:hf_|sk-|gh[pousr]_|github_pat_)[\w-]{20,})"
    rf"|(?i:\bBearer|Authorization\W+{_SCHEMES})\s+([^\s\"'\\]+)|(?i:\bCookie:)\s*([^\"'\n]+)"
)
SHORTEST_SECRET = 8  # shorter values, such as "1" and "true", are all over any command


def is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(_WORD_START.sub("-", name)) is not None


def _may_hold_secret(name: str, value: str) -> bool:
    """--tokens takes secrets as often as a count."""
    return is_secret_name(name) or (name.lstrip("-").lower() == "tokens" and not value.strip("\"'").isdigit())


def _secrets_within(argument: str) -> Iterator[str]:
    for name, value in _IN_URL.findall(argument):
        if is_secret_name(name):
            yield value
    for name, separator, value in _NAMED_VALUE.findall(_IN_CODE.sub(" ", _IN_URL.sub(" ", argument))):
        names_a_value = name.startswith("-") or separator.strip()
        if (
            names_a_value
            and _may_hold_secret(name, value)
            and not re.fullmatch(_SCHEMES, value, re.IGNORECASE)
        ):
            items = value[1:-1].split(",") if value.startswith("[") else [value]
            yield from (item.strip().strip("\"'\\") for item in items)
    yield from ("".join(groups) for groups in _BARE_SECRET.findall(argument))


def secrets_in(command: Sequence[str], environment: Mapping[str, str]) -> set[str]:
    """The values that the command or the environment names as keys, tokens or passwords."""
    found = {v for name, v in environment.items() if is_secret_name(name) and len(v) >= SHORTEST_SECRET}
    option, taken = "", 0
    for argument in command:
        # A secret may itself begin with a dash.
        if re.match(r"--" if is_secret_name(option) and not taken else r"--?[A-Za-z]", argument):
            name, _, value = argument.partition("=")
            option, taken = "" if value else name, 0
            if _may_hold_secret(name, value):
                found.add(value)
        elif _may_hold_secret(option, argument):  # vLLM takes several keys after one --api-key
            found.add(argument)
            taken += 1
        found.update(_secrets_within(argument))
    return found - {""}


def hide(text: str, secrets: set[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        whole_word = len(secret) < SHORTEST_SECRET
        text = re.sub(
            rf"(?<![\w-]){re.escape(secret)}(?![\w-])" if whole_word else re.escape(secret), HIDDEN, text
        )
    return text


def safe_command(command: Sequence[str]) -> list[str]:
    secrets = secrets_in(command, os.environ)
    return [hide(argument, secrets) for argument in command]


# What nsys needs to run, and what it adds. These are paths and switches.
_FOR_NSYS = re.compile(
    r"(?:PATH|HOME|USER|LANG|LC_[A-Z]+|TZ|TMPDIR|LD_LIBRARY_PATH|LD_PRELOAD|CUDA_DEVICE_ORDER|GLIBC_TUNABLES"
    r"|(?:NSYS|QUADD|CUPTI|NVTX)_\w+|CUDA_INJECTION\w+|TRACE_START_IMMEDIATELY|__GL_\w+)$"
)


def nsys_may_see(name: str) -> bool:
    return name in ALLOWED or (_FOR_NSYS.match(name) is not None and not is_secret_name(name))
