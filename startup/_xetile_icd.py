"""Make Intel's OpenCL CPU runtime visible to the ICD loader.

The runtime's wheel registers no ICD, and a process's first device query fixes its list of devices for good. So
`xetile.pth` imports this module as Python starts, ahead of dpctl. It may import only what `site` has already loaded.
"""

import os
import sys

LIBRARY = "libintelocl.so"


def register() -> None:
    listed = [path for path in os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep) if path]
    if any(os.path.basename(path).startswith(LIBRARY) and os.path.isfile(path) for path in listed):
        return
    # pip puts the library two levels above site-packages, which is outside sys.prefix after `pip install --user`.
    beside = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    for folder in (os.path.join(sys.prefix, "lib"), beside, os.path.join(sys.base_prefix, "lib")):
        library = os.path.join(folder, LIBRARY)
        if os.path.isfile(library):
            os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join([*listed, library])
            return


register()
