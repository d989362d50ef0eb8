"""Rules about launches that leave much of the GPU unused."""

import math
import re
from functools import partial

import numpy as np

from gpumon.analysis.intervals import busy, merge
from gpumon.analysis.occupancy import Limit, occupancy
from gpumon.analysis.rules.kernel_time import WORTHWHILE_NS, awaited, costliest, functions_like
from gpumon.analysis.rules.rule import Activity, Hit, Rule
from gpumon.traces.model import seconds
from gpumon.traces.operations import Operation

# These libraries trade occupancy for registers and shared memory on purpose.
_TUNED = re.compile("gemm|gemv|cutlass|cublas|cudnn|nvjet|xmma|flash|fmha|triton_tem|cufft", re.IGNORECASE)
# These have a block for each channel, column or chunk of parameters, or one in all. A larger batch only makes
# them longer, and the user can't choose their grid.
_FIXED_GRID = re.compile(r"\bbn_|batch_?norm|GammaBeta|nll_loss|embedding_backward|multi_tensor_apply")
_NEEDS = ("kernels", "limits")


def _small_grid(activity: Activity) -> Hit | None:
    work, sms, threads_per_sm = activity.work, activity.device.sm_count, activity.device.max_threads_per_sm
    if not sms or not threads_per_sm:
        return None
    small = activity.doing(lambda op: op.computes and bool(op.grid) and 0 < math.prod(op.grid) <= sms / 2)
    small &= work.duration >= WORTHWHILE_NS
    small = awaited(activity, small & ~functions_like(activity, _FIXED_GRID))
    if not small.any():
        return None
    # Small kernels on several streams may fill the GPU together, so add up what runs at each moment.
    times = np.concatenate((work.start[small], work.end[small]))
    order = np.argsort(times, kind="stable")
    start, end = times[order][:-1], times[order][1:]

    def blocks_and_threads(kernel: Operation) -> tuple[int, int]:
        # One block of a tuned kernel can keep its SM busy.
        threads = threads_per_sm if _TUNED.search(kernel.name) else math.prod(kernel.block)
        return math.prod(kernel.grid), math.prod(kernel.grid) * threads

    used = activity.trace.by_operation(work[small], blocks_and_threads, (float, 2))
    blocks, threads = np.cumsum(np.concatenate((used, -used))[order], axis=0)[:-1].T
    sparse = (blocks > 0) & (blocks <= sms / 2)
    start, end = start[sparse], end[sparse]
    alone = end - start - busy(work, activity.doing(lambda op: op.computes) & ~small).covered(start, end)
    worst = costliest(activity, small)
    evidence = {
        "launches": int(small.sum()),
        "kernel_seconds": seconds(alone.sum()),
        "blocks": math.prod(worst.grid),
        "sms": sms,
    }
    saving = (alone * (1 - threads[sparse] / (sms * threads_per_sm))).sum()
    return Hit(saving, merge(start, end), evidence, worst.name, culprits=small)


SMALL_GRID = Rule(
    id="small-grid",
    title="Grids are too small to fill the GPU",
    check=_small_grid,
    sentence="For {kernel_seconds}, at least half of the GPU's {sms} SMs had no block to run. The costliest "
    "kernel, {subject}, has a grid of {blocks}.",
    fix_cuda="Launch several times as many blocks as there are SMs, with less work each, or run independent "
    "kernels on separate streams.",
    fix_pytorch="Raise the batch size, or batch independent operations into one (`torch.bmm`, `torch.vmap`).",
    section="thread-and-block-heuristics",
    needs=_NEEDS,
)


def _low_occupancy(limit: Limit, activity: Activity) -> Hit | None:
    def unused(kernel: Operation) -> float:
        fit = occupancy(kernel, activity.device)
        if not fit or fit.limit != limit or not kernel.computes or not fit.blocks_per_sm:
            return 0
        # Half is plenty where it buys registers or shared memory; small blocks buy nothing.
        low = fit.ratio <= 0.5 if limit == "block size" else fit.ratio < 0.5
        queued = math.prod(kernel.grid) > fit.blocks_per_sm * (activity.device.sm_count or 0)
        # By threads, since a block smaller than a warp wastes lanes as well.
        used = fit.blocks_per_sm * math.prod(kernel.block) / (activity.device.max_threads_per_sm or 1)
        return 1 - used if low and queued and not _TUNED.search(kernel.name) else 0

    work = activity.work
    waste = activity.trace.by_operation(work, unused, np.float32)
    chosen = (waste > 0) & (work.duration >= WORTHWHILE_NS)
    if not chosen.any():
        return None
    places, worst = busy(work, chosen), costliest(activity, chosen)
    evidence = {
        "launches": int(chosen.sum()),
        "kernel_seconds": seconds(places.total),
        "occupancy_ratio": 1 - unused(worst),
        "block_threads": math.prod(worst.block),
        "registers": worst.registers,
        "shared_bytes": worst.shared_bytes,
    }
    # At best, speed grows in step with the threads that are resident.
    share = float(np.average(waste[chosen], weights=work.duration[chosen]))
    return Hit(places.total * share, places, evidence, worst.name, culprits=chosen)


def _occupancy_rule(limit: Limit, cause: str, fix_cuda: str, fix_pytorch: str) -> Rule:
    return Rule(
        id=f"occupancy-{limit.replace(' ', '-')}",
        title=f"Occupancy is limited by {limit}",
        check=partial(_low_occupancy, limit),
        sentence=f"{{subject}} can use only {{occupancy_ratio}} of an SM's threads, because {cause}. "
        "Kernels limited in this way ran for {kernel_seconds}. "
        "More threads help if it waits on latency, and not if it already fills a memory path.",
        fix_cuda=fix_cuda,
        fix_pytorch=fix_pytorch,
        section="occupancy",
        needs=_NEEDS,
    )


OCCUPANCY_BLOCK_SIZE = _occupancy_rule(
    limit="block size",
    cause="its blocks have only {block_threads} threads",
    fix_cuda="Use 128 to 256 threads a block, or ask `cudaOccupancyMaxPotentialBlockSize`.",
    fix_pytorch="Raise `num_warps` in a Triton kernel, or the block size in a custom extension.",
)
OCCUPANCY_REGISTERS = _occupancy_rule(
    limit="registers",
    cause="each thread takes {registers} registers",
    fix_cuda="Cap the registers with `__launch_bounds__` or `-maxrregcount`, unroll less, or split the "
    "kernel; `-Xptxas -v` shows spills.",
    fix_pytorch='Use smaller tiles in a Triton kernel, or let `torch.compile(mode="max-autotune")` '
    "choose them.",
)
OCCUPANCY_SHARED_MEMORY = _occupancy_rule(
    limit="shared memory",
    cause="each block of {block_threads} threads takes {shared_bytes} of shared memory",
    fix_cuda="Use smaller tiles, or more threads for the same shared memory.",
    fix_pytorch="Lower `num_stages` or the tile size in a Triton kernel, or the shared memory of a custom "
    "extension.",
)
