"""How much more memory this process could take, so that what can't fit is refused before it is tried."""

import sys
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def free_memory() -> int:
    """In bytes: the least that the machine, a container and `ulimit` allow."""
    import psutil

    process, machine = psutil.Process(), psutil.virtual_memory()
    ours = process.memory_info()
    if sys.platform != "linux":  # other systems make room by themselves, so what is available now says little
        return machine.total - ours.rss
    import resource

    room = [machine.available + psutil.swap_memory().free]
    room += [limit - (ours.rss - ours.shared) for limit in _container_limits()]
    for kind, used in ((resource.RLIMIT_AS, ours.vms), (resource.RLIMIT_DATA, ours.data)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            room.append(limit - used)
    return max(min(room), 0)


def _container_limits() -> list[int]:
    files, limits = [_CGROUPS / "memory.max", _CGROUPS / "memory" / "memory.limit_in_bytes"], []
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        files += [_CGROUPS / group / "memory.max" for group in (own, *own.parents)]
    for file in files:
        with suppress(OSError, ValueError):  # "max" means no limit
            limits.append(int(file.read_text()))
    return limits
