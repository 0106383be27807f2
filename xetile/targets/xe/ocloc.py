"""Running ocloc, Intel's offline GPU compiler."""

import shutil
import subprocess
import tempfile
from pathlib import Path

TIMEOUT_SECONDS = 300.0


def find_ocloc() -> str | None:
    return shutil.which("ocloc")


def program() -> Path:
    found = find_ocloc()
    if found is None:
        raise RuntimeError("ocloc is not on PATH; install intel-ocloc, or run tools/get-ocloc DIR and add DIR to PATH")
    return Path(found).absolute()


def build(module: bytes | str, device: str, options: str = "") -> tuple[bytes, str]:
    """The ELF file and the log, for SPIR-V or for the text of OpenCL C."""
    with tempfile.TemporaryDirectory(prefix="xetile-ocloc-") as name:
        folder = Path(name)
        source, flags = ("module.cl", []) if isinstance(module, str) else ("module.spv", ["-spirv_input"])
        (folder / source).write_bytes(module.encode() if isinstance(module, str) else module)
        flags += ["-options", options] if options else []
        arguments = ["compile", *flags, "-file", source, "-output", "module", "-output_no_suffix"]
        log = _run(arguments, device, folder, "module.bin")
        return (folder / "module.bin").read_bytes(), log


def disassemble(binary: bytes, device: str) -> dict[str, str]:
    """The text of `.ze_info` and of each section of code, by the section's name."""
    with tempfile.TemporaryDirectory(prefix="xetile-ocloc-") as name:
        folder = Path(name)
        (folder / "module.bin").write_bytes(binary)
        _run(["disasm", "-file", "module.bin", "-dump", "dump"], device, folder, "dump/.ze_info")
        paths = folder / "dump/.ze_info", *folder.glob("dump/.text.*.asm")
        return {path.name.removesuffix(".asm"): path.read_text() for path in paths}


def _run(arguments: list[str], device: str, folder: Path, product: str) -> str:
    step = f"ocloc {arguments[0]} for device={device!r}"
    try:
        done = subprocess.run(
            [program(), *arguments, "-device", device],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=TIMEOUT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired as error:
        log = (error.output or b"").decode(errors="replace")
        raise RuntimeError(f"{step} did not finish in {TIMEOUT_SECONDS:g} s:\n{log}") from None
    log = done.stdout.decode(errors="replace")
    if done.returncode or not (folder / product).exists():
        raise RuntimeError(f"{step} failed (exit status {done.returncode}):\n{log}")
    return log
