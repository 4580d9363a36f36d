"""What libraries and drivers say when they raise."""

from __future__ import annotations

import re
from typing import Literal

Cause = Literal[
    "check",  # the kernel's own assert or raise, or the unpacking of a shape
    "graph_check",  # its assertion in a compiled graph, which shows no order of steps
    "limit",  # a library says that it does not support this
    "mixed_dtypes",  # a library will not combine two dtypes
    "dtype",  # a library's error names a dtype, in words that are not listed here
    "strides",  # a library will not take this layout
    "axis",  # the kernel, or a library for it, wanted an axis that is not there
    "gradient",
    "memory",
    "accident",
]

# Libraries have no types for their limits, so their own messages are listed. A kernel's are never read.
_STATED: dict[Cause, re.Pattern[str]] = {
    "gradient": re.compile(
        r"returned an (invalid gradient|incorrect number of gradients)|must implement either the backward"
    ),
    "graph_check": re.compile(
        r"(?s)^InvalidArgumentError.*(assertion failed: \[|not compatible with expected shape)|"
        r"TorchScript interpreter.*\n(RuntimeError: AssertionError|builtins\.\w+Error)|<function _check\w* at"
    ),
    "axis": re.compile(
        r"Dimension out of range|must be a \dD tensor|does not match the (number of dimensions|length of the desired)|"
        r"Wrong shape: expected \d+ dims|correct number of indices for operand|axis -?\d+ is out of bounds for array"
    ),
    "memory": re.compile(r"^(OutOf)?MemoryError|^ResourceExhaustedError|RESOURCE_EXHAUSTED"),
    "limit": re.compile(
        r"^(NotImplementedError|UnimplementedError|OutOfResources|CompileTimeAssertionFailure)|UNIMPLEMENTED|"
        r"not implemented for '|[Uu]nsupported (\w+ )?(ScalarType|d?type)|is unsupported in linalg|"
        r"not supported for the input types|[Dd]ata ?type .* not supported|array must have data type|"
        r"cannot include dtype|can't convert np.ndarray of type|does not accept dtype|"
        r"is not in the list of allowed values|Could not find device for node|"
        r"Expected dtype \[|(does not support|not supported).*\b(bf|fp|float)\d|(bf|fp|float)\d.* not supported|"
        r"Input shapes should have|(?<!num_warps )must be (a )?power of (2|two)|exceeds triton maximum|"
        r"must have at least 16 bytes|precision '\w+' is not supported|Observed exception|"
        r"Binding inputs to tf.function failed|No valid autotuner configs"
    ),
    "mixed_dtypes": re.compile(
        r"same dtype|[Ee]xpected scalar type|should be the same|mixed dtype|no available implicit dtype promotion|"
        r"was expected to be a \w+ tensor but is a|has type \w+ that does not match type|"
        r"(initial type|Mismatched type).*\b(bf|fp)\d"
    ),
    "strides": re.compile(
        r"view size is not compatible|array must have flags|not C-contiguous|stride\(-1\) must be 1|"
        r"strides must be 16-byte aligned|base must be 16-byte aligned|Last dimension must be contiguous"
    ),
    "dtype": re.compile(
        r"^(Runtime|Type|Value|InvalidArgument)Error(?!.*(shape|broadcast|size))"
        r".*\b(Half|BFloat16|Double|b?float\d+|bf16|fp\d+|[Ff]loat8\w*|dtypes?)\b"
    ),
}
# An extension's own checks and the errors of what it calls arrive alike, as a RuntimeError.
NATIVE_ACCIDENT = re.compile(
    r"CUDA error|invalid for input of size|must match the size|out of (range|bounds)"
)
NOT_FOUND = re.compile(r"is not in list|not in tuple|is not a valid|arg is an empty|argument is empty|^Attr")
WRONG_CALL = re.compile(r"missing \d+ required|takes .* argument|invalid combination|unexpected keyword")
NEEDS_GPU = re.compile(
    r"no CUDA-capable device|driver version is insufficient|no NVIDIA driver|CUDA_HOME|"
    r"cudaError(NoDevice|InsufficientDriver)",
    re.IGNORECASE,
)


def stated_cause(text: str) -> Cause:
    """Of a library's error, as text that begins with its type."""
    return next((cause for cause, stated in _STATED.items() if stated.search(text)), "accident")


def states_a_limit(text: str) -> bool:
    return stated_cause(text) in ("limit", "mixed_dtypes", "strides", "dtype")


def breaks_the_device(message: str) -> bool:
    """After such an error, every CUDA call in the process fails."""
    return bool(
        re.search(r"illegal (memory access|instruction)|misaligned address|device-side assert", message)
    )
