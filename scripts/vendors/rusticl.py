"""Run a command with Mesa's Rusticl as the only OpenCL driver. It computes on the CPU, and poses as a GPU."""

import argparse
import os

from scripts.vendors.compilers import SUITES, mesa_tree

_OVERLAY = 'mount -t overlay overlay -o "lowerdir=$0/usr/lib:/usr/lib" /usr/lib && exec "$@"'


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.vendors.rusticl", description=__doc__)
    parser.add_argument("--suite", choices=SUITES, default="trixie")
    parser.add_argument("--as-cpu", action="store_true")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    root = mesa_tree(arguments.suite).root
    os.environ.update(
        OCL_ICD_VENDORS=str(root / "etc/OpenCL/vendors/rusticl.icd"),
        RUSTICL_ENABLE="llvmpipe",
        RUSTICL_DEVICE_TYPE="cpu" if arguments.as_cpu else "gpu",
        RUSTICL_FEATURES="fp16" if arguments.suite == "trixie" else "",
    )
    os.execvp("unshare", ["unshare", "--map-root-user", "--mount", "sh", "-c", _OVERLAY, str(root), *arguments.command])


if __name__ == "__main__":
    main()
