"""Boots a real two-node Linux under QEMU, with this Python as its init, and returns what it saw."""

import json
import os
import re
import shutil
import stat
import subprocess
import sys
from pathlib import Path

KERNEL = Path(__file__).parents[2] / "build/numa/vmlinuz"
PROGRAMS = ("sh", "cat", "sleep", "numactl")

# Two sockets of two CPUs. A display stands in for a GPU; it and a NIC hang off node 1, a drive off node 0.
# Nehalem has x86-64-v2, which numpy's wheels need.
MACHINE = """
-machine q35 -accel tcg,thread=single -cpu Nehalem,+rdrand
-smp 4,sockets=2,cores=2 -m 768 -nodefaults -display none -no-reboot
-object memory-backend-ram,id=m0,size=384M -numa node,nodeid=0,cpus=0-1,memdev=m0
-object memory-backend-ram,id=m1,size=384M -numa node,nodeid=1,cpus=2-3,memdev=m1
-numa dist,src=0,dst=1,val=21
-device pxb-pcie,id=near,bus_nr=64,numa_node=0,bus=pcie.0 -device pcie-root-port,id=p0,bus=near,chassis=1
-device pxb-pcie,id=far,bus_nr=128,numa_node=1,bus=pcie.0 -device pcie-root-port,id=p1,bus=far,chassis=2
-device pcie-root-port,id=p2,bus=far,chassis=3
-device nvme,serial=0,bus=p0 -device virtio-net-pci,bus=p1,romfile= -device virtio-gpu-pci,bus=p2
"""


def boot(script, scratch):
    """Run `script` as process 1. It writes one JSON object to the second serial port."""
    assert shutil.which("qemu-system-x86_64"), "install qemu-system-x86"
    assert KERNEL.exists(), "run tests/numa/fetch_kernel.sh"
    initrd, console, results = scratch / "initrd", scratch / "console", scratch / "results"
    files, search_path = _needs(script)
    with initrd.open("wb") as archive:
        _write_cpio(archive, files)
    options = f"console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests PYTHONPATH={search_path}"
    subprocess.run(
        [
            *("qemu-system-x86_64", *MACHINE.split(), "-kernel", KERNEL, "-initrd", initrd),
            *("-serial", f"file:{console}", "-serial", f"file:{results}"),
            *("-append", f"{options} rdinit={sys.executable} -- -S /init.py"),
        ],
        check=True,
        timeout=900,
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    initrd.unlink()
    assert results.read_text().strip(), console.read_text(errors="replace")[-4000:]
    return json.loads(results.read_text())


def _needs(script):
    """Guest path to host path, for all that the script loads when it runs here with --imports."""
    probe = subprocess.run(
        [sys.executable, script, "--imports"],
        capture_output=True,
        check=True,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""},
    )
    loaded, search_path = json.loads(probe.stdout)
    files = {os.path.normpath(path): path for path in loaded if os.path.isfile(path)}
    files |= {sys.executable: sys.executable, "/init.py": script}
    for name in PROGRAMS:
        assert shutil.which(name), f"install {name}"
        files[f"/bin/{name}"] = shutil.which(name)
    binaries = [files[f"/bin/{name}"] for name in PROGRAMS] + [sys.executable]
    binaries += [path for path in files if path.endswith(".so")]
    libraries = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    files |= {os.path.normpath(path): path for path in re.findall(r"(/\S+) \(0x", libraries)}
    for extra in ("/etc/ld.so.cache", f"{sys.prefix}/pyvenv.cfg"):
        if os.path.exists(extra):
            files[extra] = extra
    return files, ":".join(path for path in search_path if any(file.startswith(path) for file in files))


def _write_cpio(archive, files):
    def entry(name, mode, data=b"", mtime=0):
        name = name.lstrip("/").encode() + b"\0"
        numbers = (0, mode, 0, 0, 1, mtime, len(data), 0, 0, 0, 0, len(name), 0)
        for part in (b"070701" + b"".join(b"%08x" % number for number in numbers) + name, data):
            archive.write(part + b"\0" * (-len(part) % 4))

    for folder in sorted({str(parent) for name in files for parent in Path(name).parents} - {"/"}):
        entry(folder, stat.S_IFDIR | 0o755)
    for name, source in files.items():
        # Compiled modules are only used if their source keeps its time.
        entry(name, stat.S_IFREG | 0o755, Path(source).read_bytes(), int(os.stat(source).st_mtime))
    entry("TRAILER!!!", 0)
