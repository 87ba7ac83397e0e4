"""An emulated Linux machine with soft-RoCE and no network, which sees this machine's files read-only."""

import glob
import os
import platform
import shlex
import shutil
import subprocess

from support import missing

MODULES = ["9p", "9pnet_virtio", "virtio_pci", "crc32_generic", "veth", "rdma_rxe", "ib_uverbs"]
# The address of the device rxe0. The guest's loopback is its own, so nothing leaves it.
ADDRESS = "127.1.0.1"
INIT = """#!/busybox sh
/busybox mkdir -p /host /bin; /busybox --install -s /bin; export PATH=/bin
for module in /modules/*; do insmod "$module"; done
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc; mount -t sysfs sys /host/sys; mount -t devtmpfs dev /host/dev
mkdir /host/dev/shm; mount -t tmpfs tmp /host/dev/shm; cp /script /host/dev/shm
ip link set lo up; ip link add v0 type veth; ip link set veth0 up
ip addr add {address}/24 dev v0; ip link set v0 up
chroot /host {rdma} link add rxe0 type rxe netdev v0
chroot /host /bin/sh /dev/shm/script
poweroff -f
"""


def run_in_guest(script, env, folder, seconds):
    """Boots, runs a shell script with the variables `env`, and returns what the console showed."""
    root = os.environ.get("UNIPOOL_TEST_KERNEL", "/")
    kernels = sorted(glob.glob(os.path.join(root, "boot/vmlinuz-*")))
    path = os.environ["PATH"] + ":/usr/sbin:/sbin"
    tools = {
        name: shutil.which(name, path=path) for name in ("qemu-system-x86_64", "busybox", "rdma", "modprobe")
    }
    if not (kernels and all(tools.values()) and platform.machine() == "x86_64"):
        missing("QEMU, a static busybox, rdma and a kernel for them (see .ci/run)")
    version = kernels[-1].split("vmlinuz-")[-1]
    needed = subprocess.check_output(
        [tools["modprobe"], "-d", root, "-S", version, "--show-depends", "-a", *MODULES], text=True
    )
    files = dict.fromkeys(line.split()[1] for line in needed.splitlines() if line.startswith("insmod"))

    image = folder / "image"
    (image / "modules").mkdir(parents=True)
    for number, file in enumerate(files):
        shutil.copy(file, image / f"modules/{number:02}-{os.path.basename(file)}")
    shutil.copy(tools["busybox"], image / "busybox")
    (image / "init").write_text(INIT.format(address=ADDRESS, rdma=tools["rdma"]))
    (image / "init").chmod(0o755)
    exports = [
        f"export {name}={shlex.quote(value)}\n" for name, value in {**env, "TMPDIR": "/dev/shm"}.items()
    ]
    (image / "script").write_text("".join(exports) + script)
    names = "".join(f"{file.relative_to(image)}\n" for file in sorted(image.rglob("*"))).encode()
    archive = subprocess.check_output([tools["busybox"], "cpio", "-o", "-H", "newc"], input=names, cwd=image)
    (folder / "initrd").write_bytes(archive)

    command = [tools["qemu-system-x86_64"], *"-nographic -no-reboot -nic none -m 1500 -smp 1".split()]
    command += ["-kernel", kernels[-1], "-initrd", folder / "initrd"]
    # Its clock counts instructions. With a real one, a busy host would leave it no time but for its timers.
    command += ["-icount", "shift=0"]
    # At fixed addresses, processes share the code that the emulator has translated.
    command += [
        "-append",
        "console=ttyS0 quiet panic=-1 no_timer_check mitigations=off norandmaps tsc=reliable",
    ]
    command += ["-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"]
    with open(folder / "console", "wb") as console:
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=console, timeout=seconds, check=True)
    return (folder / "console").read_text(errors="replace")
