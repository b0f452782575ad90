"""Which processes, threads and devices a study may use. None of this changes its results."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from steprule.compare.design.plan import require_whole
from steprule.compare.errors import StudyError

# More processes than this for each core would only fill the memory.
MAX_PER_CORE = 4


@dataclass(frozen=True)
class Machines:
    """`gpus` are values of CUDA_VISIBLE_DEVICES, which the workers take in turn."""

    workers: int | None
    threads: int
    gpus: tuple[str, ...]
    scheduler: str | None

    def __post_init__(self) -> None:
        most = max(MAX_PER_CORE * (os.cpu_count() or 1), len(self.gpus))
        require_whole("threads", self.threads, 1, most)
        require_whole("workers", self.workers or 0, 0, most)
        if self.scheduler is not None and (self.workers is not None or self.gpus):
            raise StudyError("Give workers and gpus, or a scheduler, not both: a cluster has its own workers.")
        if self.gpus and self.workers == 0:
            raise StudyError("gpus needs worker processes. With workers=0, set CUDA_VISIBLE_DEVICES yourself.")


def gpu_names(gpus: str | Iterable[int] | None) -> tuple[str, ...]:
    """Numbers count among the devices that this process may see, as they do in a framework."""
    if gpus is None:
        return ()
    words = [word.strip() for word in gpus.split(",")] if isinstance(gpus, str) else gpus
    numbers = list(map(str, words)) if isinstance(words, Iterable) else []
    if not numbers or not all(map(str.isdecimal, numbers)):
        raise StudyError(f"gpus must list device numbers, such as '0,1', not {gpus!r}.")
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return tuple(numbers)
    visible = os.environ["CUDA_VISIBLE_DEVICES"].replace(",", " ").split()
    if max(map(int, numbers)) >= len(visible):
        raise StudyError(f"There is no GPU {max(map(int, numbers))}: CUDA_VISIBLE_DEVICES shows {len(visible)}.")
    return tuple(visible[int(number)] for number in numbers)
