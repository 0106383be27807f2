"""Under tools/dry-run: makes the calls whose names match, and prints a line of JSON for each, with its launches."""

import json
import os
import re
import sys
from pathlib import Path

from calls import CALLS

from xetile.core import ENTRY
from xetile.runtime.devices import default_device
from xetile.runtime.sycl import device as runtime
from xetile.runtime.sycl import launching
from xetile.targets.xe import offline, registers

binaries, seen, launches = {}, set(), []
build = launching.kernel_of


def spy(queue, launch, far):
    """The driver has just put any new kernel's binary into its cache."""
    kernel, cache = build(queue, launch, far), Path(os.environ["NEO_CACHE_DIR"])
    for path in set(cache.rglob("*_cache")) - seen:
        seen.add(path)
        if ENTRY.encode() in (content := path.read_bytes()):
            binaries[launch.code(), far] = path, content[content.index(b"kernels:\n") :].decode(errors="replace")
    path, info = binaries[launch.code(), far]
    made, target = offline.parse_report(ENTRY, info, ""), launch.target
    launches.append(
        {
            "kernel": launch.name,
            "binary": str(path),
            "lanes": (made.simd_size, target.lanes),
            "registers": (made.grf_count, registers.asked_for(launch.code())),
            "local memory": (made.slm_size, launch.staged().emitter.local_bytes if made.slm_size else 0),
            "work-items": (launch.sub_groups * target.lanes, kernel.work_group_size),
            "spill": made.spill_size + made.private_size,
        }
    )
    return kernel


runtime.kernel_of = launching.kernel_of = spy
device = default_device()
print(json.dumps({"target": device.machine.target.name, "fast": device.machine.target.intel, **device.facts()}))
for name in filter(re.compile(sys.argv[1]).search, CALLS):
    launches.clear()
    try:
        CALLS[name]()
        device.wait()
        error = None
    except Exception as raised:
        error = f"{type(raised).__name__}: {raised}"
    print(json.dumps({"call": name, "error": error, "launches": launches}), flush=True)
