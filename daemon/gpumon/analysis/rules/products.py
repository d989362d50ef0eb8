"""Rules about matrix products and convolutions that miss the tensor cores' fast path."""

import re
from collections import Counter

import numpy as np

from gpumon.analysis.arithmetic import Arithmetic, arithmetic_of
from gpumon.analysis.intervals import busy
from gpumon.analysis.kernel_kinds import KernelKind, kind_of
from gpumon.analysis.rules.chains import unfused_attention
from gpumon.analysis.rules.kernel_time import WORTHWHILE_NS, awaited, costliest, exposed_time
from gpumon.analysis.rules.rule import Activity, Hit, Rule
from gpumon.traces.model import Mask, seconds

_BUILT_FOR_AMPERE_OR_LATER = re.compile(r"ampere_|sm(?:[89]|1\d)\d_|cutlass_(?:[89]|1\d)\d_")
_BUILT_FOR_VOLTA = re.compile(r"volta_|turing_|sm7\d_|cutlass_7\d_")
# These have Turing's compute capability and none of its tensor cores.
_NO_TENSOR_CORES = re.compile(r"GTX 16|\bMX\d|\bT(?:[456]\d0|1[02]00|2000)\b")
_MATRIX = re.compile(r"(\d{1,18}), (\d{1,18})\]")
_LAUNCHES_ASKED = 30
_LARGE_SIZE = 4096  # past which padding to whole tiles costs next to nothing
_MOST_RATIO = 0.9
_PARTLY_HIDDEN = " The bound is less, as the host or another stream sets the pace for part of that time."
_HALVED = " The bound adds half of the other kernels' time, since a smaller type shortens them too."
_UNALIGNED = (Arithmetic.UNALIGNED_HALF, Arithmetic.UNALIGNED_TF32)


def unaligned_products(activity: Activity) -> Mask:
    return activity.doing(lambda op: arithmetic_of(op) in _UNALIGNED and kind_of(op) is KernelKind.MATMUL)


def _slow_kernels(activity: Activity, chosen: Mask, *, halves_the_rest: bool = False) -> Hit | None:
    """A faster kernel saves less than all of its time, and nothing where the host sets the pace."""
    work = activity.work
    long = chosen & (work.duration >= WORTHWHILE_NS)
    if work.duration[long].sum() <= work.duration[chosen].sum() / 2:
        return None
    places = busy(work, chosen)
    evidence = {"launches": int(chosen.sum()), "kernel_seconds": seconds(places.total)}
    rest = activity.doing(lambda op: op.computes and halves_the_rest) & ~chosen
    counted = awaited(activity, chosen | rest)
    saving = exposed_time(activity, counted & chosen) + exposed_time(activity, counted & rest) / 2
    remark = _PARTLY_HIDDEN if saving < _MOST_RATIO * places.total else _HALVED if rest.any() else ""
    return Hit(saving, places, evidence, costliest(activity, chosen).name, culprits=chosen, remark=remark)


def _unaligned_gemm(activity: Activity) -> Hit | None:
    chosen = unaligned_products(activity)
    if not (hit := _slow_kernels(activity, chosen)):
        return None
    multiple = 4 if arithmetic_of(costliest(activity, chosen)) is Arithmetic.UNALIGNED_TF32 else 8
    size = _unaligned_size(activity, chosen, multiple)
    time = activity.work.duration
    if time[chosen & unfused_attention(activity)].sum() > time[chosen].sum() / 2:
        length = f"The sequence length, {size:,}, is" if size else "The sequence length or the head size is"
        cure = (
            f"These are attention's products. {length} no multiple of {multiple}. Use "
            "`F.scaled_dot_product_attention`, which takes any length, or pad and mask the sequence."
        )
    elif size:
        step = 64 if size > _LARGE_SIZE else 8
        cure = f"Pad the dimension of {size:,} to {size + -size % step:,}, a multiple of {step}."
        if size > _LARGE_SIZE:
            cure += " If it is the vocabulary, use `model.resize_token_embeddings(pad_to_multiple_of=64)`."
    elif activity.is_jax:
        cure = "In JAX, pad the vocabulary and the layers' sizes to multiples of 8, or better of 64."
    else:
        return hit
    return hit._replace(cure=cure, evidence=hit.evidence | ({"dimension": size} if size else {}))


def _unaligned_size(activity: Activity, chosen: Mask, multiple: int) -> int | None:
    """The size that the operators of the longest launches have in common, where shapes were recorded."""
    trace, work = activity.trace, activity.work
    operators = activity.cpu[trace.doing(activity.cpu, lambda op: bool(op.shapes))]
    if not len(operators):
        return None
    longest = work[np.flatnonzero(chosen)[np.argsort(-work.duration[chosen])[:_LAUNCHES_ASKED]]]
    votes: Counter[int] = Counter()
    for call, time in zip(trace.launchers(longest), longest.duration.tolist(), strict=True):
        start, lane = trace.cpu.start[call], trace.cpu.lane[call]
        around = operators[(operators.lane == lane) & (operators.start <= start) & (start < operators.end)]
        if call < 0 or not len(around):
            continue
        matrices = _MATRIX.findall(trace.operations[around.operation[around.duration.argmin()]].shapes)
        rows, columns = ({int(matrix[axis]) for matrix in matrices} for axis in (0, 1))
        # A row's length decides alignment. The count of rows does so only in a transposed matrix.
        for size in rows | columns:
            if size % multiple and size > 1:
                votes[size] += time * (2 if size in columns else 1)
    return votes.most_common(1)[0][0] if votes else None


UNALIGNED_GEMM = Rule(
    id="unaligned-gemm",
    title="Matrix products are not aligned for the tensor cores",
    check=_unaligned_gemm,
    sentence="Products ran for {kernel_seconds} on fallback kernels, because a matrix's rows do not start at "
    "multiples of 16 bytes. The costliest is {subject}.",
    fix_cuda="Make the sizes, leading dimensions and addresses of the matrices multiples of 16 bytes: 8 "
    "elements of half precision, or 4 of TF32.",
    fix_pytorch="Pad the vocabulary and the layers' sizes to multiples of 8, or better of 64, as "
    "`model.resize_token_embeddings(pad_to_multiple_of=64)` does. A PyTorch profile with "
    "`record_shapes=True` lets this report name the dimension.",
    section="a-sequential-but-misaligned-access-pattern",
)

_FOR_PRODUCTS = (
    'Allow TF32 with `torch.set_float32_matmul_precision("high")`. `torch.autocast` with bfloat16 shortens '
    "other kernels too, so it may gain more than this bound."
)
_FOR_CONVOLUTIONS = (
    "Leave `torch.backends.cudnn.allow_tf32` on. If it is, help cuDNN to a tensor-core kernel with "
    "`memory_format=torch.channels_last`, channels in multiples of 8 and `torch.backends.cudnn.benchmark`."
)
_BEFORE_AMPERE = (
    'This GPU has no TF32, so use float16: `torch.autocast("cuda", dtype=torch.float16)`, with '
    "`torch.amp.GradScaler` in training."
)
_FOR_FLOAT64 = (
    "These are float64. If the accuracy allows, use float32 with TF32, or mixed precision. An array from "
    "NumPy is float64 unless it is converted."
)
_FOR_JAX = (
    'In JAX, leave `jax_default_matmul_precision` unset or make it "tensorfloat32", and drop '
    '`precision="highest"` where it is not needed.'
)
_FOR_JAX_BEFORE_AMPERE = "This GPU has no TF32, so in JAX cast the products' inputs to `jnp.float16`."
_FOR_JAX_FLOAT64 = "These are float64. In JAX, turn `jax_enable_x64` off if the accuracy allows."


def _generation(activity: Activity) -> int:
    """The major compute capability, or where the file lacks it, the least that its kernels need."""
    if activity.device.compute_major:
        return activity.device.compute_major
    names = [activity.trace.operations[each].name for each in np.unique(activity.work.operation)]
    built_for = {8: _BUILT_FOR_AMPERE_OR_LATER, 7: _BUILT_FOR_VOLTA}
    return next((major for major, pattern in built_for.items() if any(map(pattern.search, names))), 0)


def _in_float32(activity: Activity, kind: KernelKind) -> Mask:
    """Where most launches use TF32 it is allowed already, and the rest are the library's own choice."""
    of_kind = activity.doing(lambda op: kind_of(op) is kind)
    plain = of_kind & activity.doing(lambda op: arithmetic_of(op) is Arithmetic.FLOAT32)
    tf32 = activity.doing(lambda op: arithmetic_of(op) in (Arithmetic.TF32, Arithmetic.UNALIGNED_TF32))
    return np.zeros_like(plain) if (of_kind & tf32).sum() > plain.sum() else plain


def _no_tensor_cores(activity: Activity) -> Hit | None:
    generation = _generation(activity)
    if generation < 7 or _NO_TENSOR_CORES.search(activity.device.model or ""):
        return None
    products = _in_float32(activity, KernelKind.MATMUL)
    convolutions = _in_float32(activity, KernelKind.CONVOLUTION)
    doubles = activity.doing(lambda op: arithmetic_of(op) is Arithmetic.FLOAT64)
    chosen, time = products | convolutions | doubles, activity.work.duration
    is_jax, is_double = activity.is_jax, time[doubles].sum() > time[chosen].sum() / 2
    # A type of half the size also halves what the other kernels read and write.
    if not (hit := _slow_kernels(activity, chosen, halves_the_rest=is_double or generation < 8)):
        return None
    if is_double:
        return hit._replace(cure=_FOR_JAX_FLOAT64 if is_jax else _FOR_FLOAT64)
    if generation < 8:
        return hit._replace(cure=_FOR_JAX_BEFORE_AMPERE if is_jax else _BEFORE_AMPERE)
    shares = {_FOR_PRODUCTS: time[products].sum(), _FOR_CONVOLUTIONS: time[convolutions].sum()}
    cures = [cure for cure, share in shares.items() if share >= time[chosen].sum() / 10]
    return hit._replace(cure=_FOR_JAX if is_jax else " ".join(cures))


NO_TENSOR_CORES = Rule(
    id="no-tensor-cores",
    title="Products or convolutions do not use the tensor cores",
    check=_no_tensor_cores,
    sentence="Matrix products and convolutions in full precision ran for {kernel_seconds} on CUDA cores, "
    "though this GPU has tensor cores. The costliest is {subject}.",
    fix_cuda="Use half precision or, from Ampere on, TF32: `CUBLAS_COMPUTE_32F_FAST_TF32` in cuBLAS, and no "
    "`CUDNN_FMA_MATH` in cuDNN. `NVIDIA_TF32_OVERRIDE=0` forbids TF32 in both.",
    fix_pytorch=_FOR_PRODUCTS,
    section="arithmetic-instructions",
)
