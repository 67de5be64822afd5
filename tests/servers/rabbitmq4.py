"""RabbitMQ 4.0 from Debian 13, in a chroot that is built once and kept in the user's cache folder."""

import os
import sys
from pathlib import Path

from .packages import as_root, cache_folder, ensure, only_one, run
from .rabbitmq import RabbitMQ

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


class RabbitMQ4(RabbitMQ):
    def install(self):
        self.root = cache_folder() / "trixie"
        with only_one("trixie"):
            if not self.root.exists():
                build(self.root)
        return Path("/usr/lib/rabbitmq/bin")

    def tool(self, name):
        unshare = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
        return [*unshare, "sh", "-ec", ENTER, "sh", self.root, self.folder, self.programs / name]


def build(root):
    debootstrap, mirror = ensure("debootstrap"), debian_mirror()
    print(f"The tests need RabbitMQ 4: installing Debian 13 in {root}.", file=sys.stderr, flush=True)
    partial = root.with_suffix(".partial")
    run(*as_root(), "rm", "-rf", "--one-file-system", partial)
    options = ["--variant=minbase", "--include=rabbitmq-server"]
    run(*as_root(), "unshare", "--mount", debootstrap, *options, "trixie", partial, mirror)
    run(*as_root(), "tee", partial / "etc/hosts", input="127.0.0.1 localhost\n")
    run(*as_root(), "mv", partial, root)


def debian_mirror():
    def configured():
        return run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()

    if not configured():
        run(*as_root(), "apt-get", "-qq", "update")
    if mirrors := configured():
        return mirrors[0]
    raise RuntimeError(
        "RabbitMQ 4 is installed from apt's Debian mirror, and there is none. Run this on Debian."
    )
