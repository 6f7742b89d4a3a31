"""Debian packages unpacked into a private folder, and commands that run with that folder as their root."""

import getpass
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import platformdirs

HOME = platformdirs.user_cache_path("onnxruntime-ep-opencl-vendors")
_SOURCE = "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian {} main\n"
_ENTER = 'for f in proc dev sys; do mount --rbind -m /$f "$0/$f" || exit; done; exec unshare --root="$0" "$@"'
# The rule holds only in the command's own user namespace, which takes Linux 6.7.
_EMULATE = 'mount -t binfmt_misc -m none "$0/binfmt" && printf %s {} >"$0/binfmt/register" || exit; '


@dataclass(frozen=True)
class Tree:
    suite: str
    architecture: str = "amd64"
    home: Path = HOME

    @property
    def root(self) -> Path:
        return self.home / f"{self.suite}-{self.architecture}"

    @property
    def _native(self) -> "Tree":
        return replace(self, architecture="amd64")

    def install(self, *packages: str) -> None:
        """Unpack those that are missing, with their dependencies. Nothing is installed on the system."""
        if self.architecture == "arm64":
            self._native.install("qemu-user")
        marks = self.root / "unpacked"
        missing = [package for package in packages if not (marks / package).exists()]
        if not missing:
            return
        print(f"Unpacking {', '.join(missing)} into {self.root}", flush=True)
        state = self.root / "apt"
        if not state.exists():
            self._start(state)
        with tempfile.TemporaryDirectory() as downloads:
            self._apt(f"-oDir::Cache={downloads}", "install", "--download-only", "--no-install-recommends", *missing)
            for archive in Path(downloads).glob("archives/*.deb"):
                if not (marks / archive.name).exists():
                    subprocess.run(["dpkg-deb", "-x", archive, self.root], check=True)
                    (marks / archive.name).touch()
        for package in missing:
            (marks / package).touch()

    def file(self, pattern: str) -> str:
        """The path inside the tree of the last file that matches."""
        found = sorted(self.root.glob(pattern))
        if not found:
            raise SystemExit(f"{self.root} has no {pattern}")
        return f"/{found[-1].relative_to(self.root)}"

    def _start(self, state: Path) -> None:
        for folder in ("apt/lists/partial", "unpacked", "proc", "dev", "tmp", "usr/bin", "usr/lib", "usr/lib64"):
            (self.root / folder).mkdir(parents=True, exist_ok=True)
        (state / "sources.list").write_text(_SOURCE.format(self.suite))
        try:
            self._apt("update", "--error-on=any")
        except BaseException:
            shutil.rmtree(self.root)
            raise
        for folder in ("bin", "lib", "lib64"):
            (self.root / folder).symlink_to(f"usr/{folder}")

    def _apt(self, *arguments: str) -> None:
        state = self.root / "apt"
        settings = {
            "Dir::State": state,
            "Dir::State::status": "/dev/null",
            "Dir::Cache": state,
            "Dir::Etc::SourceList": state / "sources.list",
            "Dir::Etc::SourceParts": "-",
            "APT::Architecture": self.architecture,
            "APT::Architectures": self.architecture,
            "APT::Sandbox::User": getpass.getuser(),
            "Debug::NoLocking": 1,
        }
        options = [f"-o{name}={value}" for name, value in settings.items()]
        subprocess.run(["apt-get", "-qq", "-y", *options, *arguments], check=True)

    def command(self, *arguments: str, environment: Mapping[str, str] = {}) -> list[str]:
        """The command line that runs a program of the tree, with these variables and no others."""
        variables = [f"{name}={value}" for name, value in ({"HOME": "/tmp"} | dict(environment)).items()]
        inside = ["/usr/bin/env", "-i", "PATH=/usr/bin", *variables, *arguments]
        enter = _ENTER
        if self.architecture == "arm64":
            enter = _EMULATE.format(shlex.quote(self._emulation_rule())) + enter
        return ["unshare", "--map-root-user", "--mount", "sh", "-c", enter, str(self.root), *inside]

    def _emulation_rule(self) -> str:
        """Debian's rule that has QEMU run Arm programs, with the path of this QEMU."""
        *fields, _, flags = (self._native.root / "usr/share/qemu/binfmt.d/qemu-aarch64.conf").read_text().split(":")
        return ":".join([*fields, str(self._native.root / "usr/bin/qemu-aarch64"), flags.strip()])
