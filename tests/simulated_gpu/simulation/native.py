"""Compiles device.cpp, keeps the result in the user's cache, and loads it. It imports no torch."""

import ctypes
import hashlib
import os
import shutil
import subprocess
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cpp")
COMPILER = os.environ.get("CXX", "g++")

#: The functions at the end of device.cpp, once `load` has run.
device: ctypes.CDLL


def obstacle() -> str | None:
    """Say why this machine cannot run the simulation, if it cannot."""
    if any((_torch_folder() / "lib" / f"libtorch_{kind}.so").exists() for kind in ("cuda", "hip")):
        return "simulated GPUs need a CPU build of torch, and this one has GPU kernels of its own"
    if not shutil.which(COMPILER):
        return f"simulated GPUs need a C++ compiler, and there is no {COMPILER}"
    return None


def build() -> Path:
    """Return the compiled library. Of several processes, one compiles and the others wait."""
    from filelock import FileLock

    torch = _torch_folder()
    key = hashlib.sha256(f"{SOURCE.read_text()}{torch}{version('torch')}".encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardwise-tests"
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / f"simulated-gpu-{key[:16]}.so"
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            partial = library.with_suffix(".partial")
            compiling = ["-std=c++20", "-shared", "-fPIC", f"-I{torch}/include", SOURCE]
            linking = [f"-L{torch}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch}/lib"]
            subprocess.run([COMPILER, *compiling, *linking, "-o", partial], check=True, timeout=280)
            partial.rename(library)
    return library


def load(library: Path) -> None:
    """Register the device with torch's C++ libraries."""
    global device
    ctypes.CDLL(_torch_folder() / "lib" / "libtorch_cpu.so")
    device = ctypes.PyDLL(library)


def _torch_folder() -> Path:
    return Path(find_spec("torch").origin).parent
