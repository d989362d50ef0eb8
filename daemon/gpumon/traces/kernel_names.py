"""Reads a kernel's name: which function it is, and whether it exchanges data with other GPUs."""

import re
from functools import lru_cache

# A name is the traced program's own word, so its length is bounded before any pattern sees it.
LONGEST_NAME = 1000
CACHED_NAMES = 2**14
_UNNAMED_SCOPE = re.compile(r"\(anonymous namespace\)::|<unnamed>::")
_RETURN_TYPE = re.compile(r"^(?:void |[\w:]+<.*?>::type (?=\w))")
_COLLECTIVES = (
    r"(?<![a-z])[nr]ccl|msccl|nvshmem|rocshmem",
    # These words name the collectives of vLLM, SGLang, TensorRT-LLM, FlashInfer, MSCCL++, XLA and PyTorch's
    # symmetric memory. "small_reduce" and "allgathered" are none.
    r"(?:(?<![a-z])|(?-i:(?=A))|(?<=shot))all[_-]?(?:reduce|gather(?!ed)|to[_-]?all|2all)",
    r"reduce[_-]?scatter|collective[_-](?:permute|broadcast)",
    r"cross_device_reduce",  # vLLM, SGLang and AITER
    r"(?<![a-z0-9])a2a(?![a-z0-9])|moeA2A(?:Dispatch|Combine)",  # TensorRT-LLM and FlashInfer
    r"NormLamport|ipc_\w*(?:push|rsag)|push_oneshot",  # FlashInfer
    r"deep_ep::(?!.*get_dispatch_layout)",
    r"multimem_|c10d::(?:symmetric_memory|intra_node_comm)::",  # PyTorch
    r"userbuffers_",  # Transformer Engine and TensorRT-LLM
    r"multi_?gpu_?barrier",  # XLA
)
_COMMUNICATION = re.compile("|".join(_COLLECTIVES), re.IGNORECASE)
# Inductor names a kernel after all the operators around it, a collective among them. A product that is
# fused with a collective counts as compute, as it would if the two overlapped.
_COMPUTES_ANYWAY = re.compile(r"triton_(?:poi|red|per|tem|for|spl)_|(?<!fb)gemm|matmul", re.IGNORECASE)


@lru_cache(CACHED_NAMES)
def function_of(name: str) -> str:
    """With its namespaces, and without its return type, template arguments and parameters."""
    bare = _RETURN_TYPE.sub("", _UNNAMED_SCOPE.sub("", name[:LONGEST_NAME]))
    return re.split("[<(]", bare, maxsplit=1)[0]


@lru_cache(CACHED_NAMES)
def is_communication(name: str) -> bool:
    function = function_of(name)
    return bool(_COMMUNICATION.search(function)) and not _COMPUTES_ANYWAY.search(function)
