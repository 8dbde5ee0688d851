"""Small disks of a test's own. Mounting them needs root, as the test network does."""

import contextlib
import subprocess


@contextlib.contextmanager
def mounted(folder, kind="tmpfs", mib=None):
    folder.mkdir()
    options = ["-o", f"size={mib}m"] if mib else []
    subprocess.run(["mount", "-t", kind, *options, kind, str(folder)], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", str(folder)], check=True)


def fill_up(folder):
    """Returns the file that takes the disk's last byte."""
    filler = folder / "filler"
    with contextlib.suppress(OSError), open(filler, "wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    return filler
