"""PyTorch's operators, as its own profiler and its NVTX ranges name them."""

import re
from typing import Any

_OPERATOR = re.compile(r"[a-z_]\w*::\w|\w+Backward\d*$")
_BACKWARD = re.compile(r"autograd::engine::evaluate_function|\w+Backward\d*$")
_TYPE_NAMES = {
    "float": "float32",
    "double": "float64",
    "c10::Half": "float16",
    "long int": "int64",
    "long": "int64",
    "__int64": "int64",
    "int": "int32",
    "short int": "int16",
    "short": "int16",
    "signed char": "int8",
    "unsigned char": "uint8",
    "TensorList": "list",
    "GenericList": "list",
}


def is_operator_name(name: str) -> bool:
    """For files that have one category for operators and for labels."""
    return bool(_OPERATOR.match(name))


def is_backward(name: str) -> bool:
    return bool(_BACKWARD.match(name))


def type_name(written: str) -> str:
    return _TYPE_NAMES.get(written) or written.removeprefix("c10::").lower()


def shapes_text(sizes: Any, types: Any = None) -> str:
    """Such as "bfloat16[8, 64], list[[8], [8]]". Inputs with no dimensions are left out."""
    if not isinstance(sizes, list):
        return ""
    names = map(str, types) if isinstance(types, list) and len(types) == len(sizes) else [""] * len(sizes)
    return ", ".join(f"{type_name(name)}{size}" for name, size in zip(names, sizes, strict=True) if size)
