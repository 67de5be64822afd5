"""Given releases of RabbitMQ, whatever the system has. Each runs in a chroot of the Debian suite that has it."""

import os
from pathlib import Path

from .debian import unpacked
from .packages import cache_folder
from .rabbitmq import RabbitMQ

# The broker's start scripts need these, and its package takes them for granted.
TOOLS = ("dash", "coreutils", "sed", "grep", "libc-bin", "hostname", "tzdata")

# Runs in a mount namespace of its own, so the mounts go when the process does, however it ends.
ENTER = """
root=$1 folder=$2; shift 2
mount --rbind /proc "$root/proc"
mount --rbind /dev "$root/dev"
mount -t tmpfs tmpfs "$root/tmp"
mkdir -p "$root$folder"
mount --bind "$folder" "$root$folder"
PATH=/usr/sbin:/usr/bin:/sbin:/bin exec chroot "$root" env -C "$folder" "$@"
"""


class UnpackedRabbitMQ(RabbitMQ):
    release: str
    suite: str

    def install(self):
        super().install()  # for epmd, which runs outside the chroot
        root = cache_folder() / f"rabbitmq-{self.release}"
        self.root = unpacked(root, self.suite, ["rabbitmq-server", *TOOLS], make_bootable)
        return Path("/usr/lib/rabbitmq/bin")

    def tool(self, name):
        unshare = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
        return [*unshare, "sh", "-ec", ENTER, "sh", self.root, self.folder, self.programs / name]


class RabbitMQ310(UnpackedRabbitMQ):
    release, suite = "3.10", "bookworm"


class RabbitMQ4(UnpackedRabbitMQ):
    release, suite = "4.0", "trixie"


class RabbitMQ43(UnpackedRabbitMQ):
    release, suite = "4.3", "sid"


def make_bootable(root):
    """Add what installing the packages would have made."""
    for name in ("proc", "dev", "tmp"):
        (root / name).mkdir(exist_ok=True)
    for name in ("bin", "sbin", "lib", "lib64"):
        if not os.path.lexists(root / name):
            (root / name).symlink_to(f"usr/{name}")
    (root / "etc/hosts").write_text("127.0.0.1 localhost\n")
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\n")
