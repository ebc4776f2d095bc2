"""Each op as one letter, so that a step is a string and a layer is a pattern in it.

A layer of Llama under vLLM reads `NGrkAGNGVG`: norm, QKV, RoPE, KV write, attention, and so on.
"""

import re

import numpy as np

from llmprof.analyzers.glossary import describe, layer_role
from llmprof.analyzers.rank.kernels import launching_operators
from llmprof.analyzers.rank.steps.inferred.roles import Role, role_of
from llmprof.detail import WorkKind
from llmprof.parts import ModelPart
from llmprof.trace import NONE, Ints, OpKind, RankTrace

_OF_CATEGORY = {
    "gemm": "G",
    "attention": "A",  # W where its name tells of a sliding window
    "state-space": "S",
    "convolution": "c",
    "kv-cache": "k",
    "rope": "r",
    "norm": "N",
    "activation": "V",
    "quantization": "q",
    "moe": "E",
    "embedding": "M",
    "sampling": "P",
    "softmax": "X",
    "indexing": "i",  # w where it writes, as plain PyTorch does to its KV cache
    "copy": "y",  # U for an upload, D for a download
    "bookkeeping": ",",
    "gradient": "B",
    "optimizer": "B",
    "other": "?",
}
_ARITHMETIC = "."  # x for an exponential, which may be half of a softmax
# By the `role` of a glossary entry, which outranks its category.
_OF_ROLE = {
    "matmul-tail": "g",
    "before-matmul": "q",
    "beside-attention": "a",
    "norm-piece": "n",
    "compiled": "t",
    "routing": "R",
    "pick": "P",
    "kv-transfer": "o",
}
# C is a collective that ends a block, as an all-reduce does. T carries tokens to experts or stages.
_CARRIES_TOKENS = ("all_to_all", "send_recv")
_GRAPH = "Z"
_WRITE = re.compile("index_(copy|put)")
_WINDOW = re.compile(r"(?i)sliding|(?<![a-z])swa(?![a-z])")


def parts_by_letter(default: int, **letters: str) -> Ints:
    """A table from each letter's code to a part. The keywords are the names of parts."""
    table = np.full(128, default, np.int8)
    for part, own in letters.items():
        table[list(own.encode())] = ModelPart[part.upper()]
    return table


def letters_of(trace: RankTrace, work: Ints) -> Ints:
    """The code of each op's letter."""
    ops = trace.ops
    letters = trace.by_name(ops.name, lambda name: ord(_letter(name)), np.uint8)
    letters[ops.kind == OpKind.GRAPH] = ord(_GRAPH)
    letters[(work == WorkKind.COMMUNICATION) & (letters == ord("?"))] = ord("C")
    if len(unknown := np.flatnonzero(letters == ord("?"))):
        # The operator that first launched it may be in the glossary.
        _, first, which = np.unique(ops.name[unknown], return_index=True, return_inverse=True)
        operators = launching_operators(trace, unknown[first]).tolist()
        borrowed = [
            _OF_CATEGORY.get(describe(trace.names[name], trace.names[operator]).category, _ARITHMETIC)
            if operator != NONE
            else "?"
            for name, operator in zip(ops.name[unknown[first]].tolist(), operators, strict=True)
        ]
        letters[unknown] = np.frombuffer("".join(borrowed).encode(), np.uint8)[which]
    return letters


def _letter(name: str) -> str:
    info, clues = describe(name), role_of(name)
    if info.category == "communication":
        return "T" if info.collective in _CARRIES_TOKENS else "C"
    for clue, letter in (
        (Role.UPLOAD, "U"),
        (Role.DOWNLOAD, "D"),
        (Role.BACKWARD, "B"),
        (Role.EXPONENTIAL, "x"),
    ):
        if clues & clue:
            return letter
    if role := layer_role(name):
        return _OF_ROLE[role]
    if info.category == "attention" and _WINDOW.search(name):
        return "W"
    if info.category == "indexing" and _WRITE.search(name):
        return "w"
    return _OF_CATEGORY.get(info.category, _ARITHMETIC)
