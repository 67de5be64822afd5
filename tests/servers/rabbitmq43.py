"""RabbitMQ 4.3 from Debian's unstable suite, unpacked once into the user's cache folder."""

import sys
from pathlib import Path

from .mysql import unpack
from .packages import cache_folder, only_one
from .rabbitmq4 import RabbitMQ4

# The broker's start scripts need these, and its package takes them for granted.
TOOLS = ("dash", "coreutils", "sed", "grep", "libc-bin", "hostname", "tzdata")


class RabbitMQ43(RabbitMQ4):
    def install(self):
        self.root = cache_folder() / "rabbitmq43"
        with only_one("rabbitmq43"):
            if not self.root.exists():
                print(
                    f"The tests need RabbitMQ 4.3: unpacking it in {self.root}.", file=sys.stderr, flush=True
                )
                unpack("sid", ["rabbitmq-server", *TOOLS], self.root)
            make_bootable(self.root)
        return Path("/usr/lib/rabbitmq/bin")


def make_bootable(root):
    """Add what installing the packages would have made."""
    for name in ("proc", "dev", "tmp"):
        (root / name).mkdir(exist_ok=True)
    for name in ("bin", "sbin", "lib", "lib64"):
        if not (root / name).is_symlink():
            (root / name).symlink_to(f"usr/{name}")
    (root / "etc/hosts").write_text("127.0.0.1 localhost\n")
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\n")
