"""The peak resident memory of a worker on a CPU: its tensors, less what stays on disk, plus the runtime around them.

The sizes here were measured on Linux with glibc; benchmarks/cpu_memory.py checks them against real jobs.
"""

from tuning_sdk.planning.footprint import FLOAT, Footprint

_MIB = 2**20
_IMPORTS_BYTES = 430 * _MIB
_BITSANDBYTES_BYTES = 30 * _MIB
_KERNEL_CACHE_BYTES = 180 * _MIB  # oneDNN's, which 16-bit arithmetic fills within a few steps
MOST_ARRANGED_BYTES = 2**28  # up to this, the trainer holds the layers' matrices once for each direction
_HEAP_SLACK = 0.15
_MARGIN = 1.05


def resident_bytes(sizes: Footprint, dtype: str, shards: int, passing: int, highest_token: int | None) -> int:
    """`passing` is the most that a step holds beyond the lasting state."""
    shape, width = sizes.shape, sizes.width
    lasting, runtime = sum(sizes.sharded(shards).state), _IMPORTS_BYTES
    matrices = width * sum(n * w.size for layer, n in shape.distinct_layers for w in layer.weights if w.adapted)
    frozen_in_place = not sizes.full and shards == 1
    arranged = frozen_in_place and not sizes.quantization and shape.family.fast_path and matrices <= MOST_ARRANGED_BYTES
    if arranged:
        lasting += matrices
    if arranged or width < FLOAT:
        runtime += _KERNEL_CACHE_BYTES
    if sizes.quantization:
        runtime += _BITSANDBYTES_BYTES
    if frozen_in_place and shape.stored_dtype == dtype and not shape.tied_embeddings and highest_token is not None:
        # The embedding table stays a mapped file, of which only the rows that are read take memory.
        lasting -= max(shape.vocab_size - highest_token, 0) * shape.hidden_size * width
    return int(_MARGIN * (runtime + lasting + max((1 + _HEAP_SLACK) * passing, sizes.saving_bytes)))
