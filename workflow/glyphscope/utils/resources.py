"""Estimate the threads, memory and time that a stage requests, from the size of its input."""

import math
from typing import NamedTuple

_PAIRS_PER_SECOND = 2e9
_IMAGES_PER_THREAD = 20_000


class ResourceModel(NamedTuple):
    """Memory and time per million images of 1,024 bits, with a margin for a much slower CPU."""

    mb: float = 700
    seconds: float = 60
    base_mb: int = 500
    base_seconds: int = 120
    threads: int = 1
    list_count: float = 3  # neighbor lists in memory at once; their size is proportional to k
    is_search: bool = False  # whether the runtime also grows with the number of image pairs

    def get_thread_count(self, image_count: int) -> int:
        return min(self.threads, 1 + image_count // _IMAGES_PER_THREAD)


class ResourceRequest(NamedTuple):
    threads: int
    mem_mb: int
    runtime: int  # minutes


def estimate_resources(
    model: ResourceModel,
    image_count: int,
    bit_count: int,
    k: int,
    pair_count: float = 0,
    kernel_size: int = 0,
) -> ResourceRequest:
    """Return the request of a job on `image_count` images.

    `pair_count` is the number of distances of a search, and `kernel_size` the side of a kernel
    matrix.
    """
    millions = image_count / 1e6 * max(1, bit_count / 1024)
    lists_mb = model.list_count * image_count * (8 * k + 32) / 1e6
    return ResourceRequest(
        threads=model.get_thread_count(image_count),
        mem_mb=math.ceil(
            model.base_mb
            + model.mb * millions
            + lists_mb
            + kernel_size * (8 * kernel_size + 40_000) / 1e6
        ),
        runtime=math.ceil(
            (model.base_seconds + model.seconds * millions + pair_count / _PAIRS_PER_SECOND) / 60
        ),
    )
