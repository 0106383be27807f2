"""Writing a file so that it appears whole or not at all."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Gives an empty draft beside the file. It takes the file's place, with its permissions, if the block succeeds."""
    file = file.resolve()
    (draft := file.with_name(f".{uuid.uuid4().hex}.tmp")).touch()
    try:
        mode = (file if file.exists() else draft).stat().st_mode
        yield draft
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.chmod(mode)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
