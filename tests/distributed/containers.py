"""Images, pods and containers without Docker, made of namespaces by bubblewrap.

This machine's own files stand in for the base images.
"""

import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from tests.distributed.networks import plug_in
from tests.distributed.processes import started
from tests.waiting import eventually

ROOT = Path(__file__).parents[2]
PATH = "/usr/local/bin:/usr/bin:/bin"


@dataclass
class Stage:
    """The instructions of one stage of deploy/Dockerfile."""

    arguments: dict[str, str] = field(default_factory=dict)
    instructions: list[tuple[str, str]] = field(default_factory=list)

    def __getitem__(self, wanted):
        return [rest for name, rest in self.instructions if name == wanted]


def stages(**given):
    """Read the Dockerfile, with these build arguments."""
    text = (ROOT / "deploy" / "Dockerfile").read_text().replace("\\\n", "")
    found = [outer := Stage()]
    for name, rest in (line.split(maxsplit=1) for line in text.splitlines() if line[:1].isupper()):
        if name == "FROM":
            found.append(Stage())
        elif name == "ARG":
            key, _, default = rest.partition("=")
            found[-1].arguments[key] = given.get(key, default or outer.arguments.get(key, ""))
        else:
            found[-1].instructions.append((name, rest))
    return found[1:]


def confined(mounts, *options):
    """Give a command's prefix, under which it sees this machine's files but for the mounts."""

    def around(folder):
        for path in folder.iterdir():
            if str(path) in mounts:
                continue
            if path.is_symlink():
                yield from ("--symlink", path.readlink(), path)
            elif any(path in Path(target).parents for target in mounts):
                yield from around(path)  # So that no mount point is made on this machine.
            else:
                yield from ("--dev-bind-try", path, path)

    binds = [word for target in sorted(mounts) for word in ("--bind", mounts[target], target)]
    return ["bwrap", "--die-with-parent", *around(Path("/")), *binds, *options]


class Image:
    """The files and settings that the Dockerfile adds to its base image."""

    def __init__(self, folder):
        self.folder, last = Path(folder), stages()[-1]
        self.mounts = {"/opt/rorqual": self.folder / "opt", "/usr/local/bin": self.folder / "bin"}
        self.env = dict(word.split("=") for line in last["ENV"] for word in shlex.split(line))
        [self.user], [self.home] = last["USER"], last["WORKDIR"]

    def build(self):
        """Install the package from the files that are copied, as the Dockerfile does."""
        first, source = stages()[0], self.folder / "source"
        for each in (source, *self.mounts.values()):
            each.mkdir()
        python = self.folder / "bin" / "python"  # A link would mislead `venv` about its home.
        python.write_text(f'#!/bin/sh\nexec "{Path(sys.executable).resolve()}" "$@"\n')
        python.chmod(0o755)
        unbuilt = shutil.ignore_patterns("__pycache__", "*.so")
        for *names, target in map(str.split, first["COPY"]):
            for name in names:
                if (ROOT / name).is_dir():
                    shutil.copytree(ROOT / name, source / target, ignore=unbuilt)
                else:
                    shutil.copy(ROOT / name, source / target)
        [workdir] = first["WORKDIR"]
        inside = confined(self.mounts | {workdir: source}, "--chdir", workdir)
        quickly = {"CCACHE_BASEDIR": workdir, "PIP_COMPILE": "false"}
        env = os.environ | quickly | first.arguments | {"PATH": PATH, "PYTHONPATH": ""}
        for command in first["RUN"]:
            subprocess.run([*inside, "sh", "-c", command], env=env, check=True)
        self.finish()
        return self

    def finish(self, **arguments):
        """Run the last stage. Give the commands that need a real root, which are only noted."""
        last, notes = stages(**arguments)[-1], self.folder / "notes"
        notes.write_text("")
        as_root = ("apt-get", "rm", "useradd")
        noting = "".join(f"alias {name}='echo >>{notes} {name}'\n" for name in as_root)
        for command in last["RUN"]:
            shell = [*confined(self.mounts), "sh", "-c", noting + command]
            subprocess.run(shell, env=last.arguments | {"PATH": PATH}, check=True)
        return notes.read_text().splitlines()


class Pod:
    """A host name, a network and perhaps processes, which its containers share.

    Make it on a hub. `hosts` gives the addresses of other names.
    """

    def __init__(self, stack, folder, number, hosts=(), shares_processes=False):
        self.stack, self.folder = stack, folder / f"pod{number}"
        self.address, self.shares_processes = f"10.0.{number}.2", shares_processes
        self.folder.mkdir()
        names = {"localhost": "127.0.0.1", self.folder.name: self.address} | dict(hosts)
        (self.folder / "hosts").write_text("".join(f"{a} {n}\n" for n, a in names.items()))
        self.pid = self.hold([], "--net", "--uts", "--ipc")
        plug_in(self.pid, number)
        self.within = ["nsenter", "--target", str(self.pid), "--net", "--uts", "--ipc"]
        subprocess.run([*self.within, "hostname", self.folder.name], check=True)
        # Ray probes cloud metadata addresses, so there must be no way out.
        assert not subprocess.check_output([*self.within, "ip", "route", "show", "default"])

    def hold(self, within, *namespaces):
        """Give the id of the first process in a new namespace of processes, which only waits."""
        unshare = ["unshare", *namespaces, "--pid", "--mount-proc", "--kill-child"]
        command = [*within, *unshare, "sh", "-c", "sleep infinity & wait"]  # It reaps orphans.
        holder = self.stack.enter_context(started(command, self.folder / "log"))
        return eventually(lambda: [p for p in holder.children() if p.name() == "sh"])[0].pid


class Container:
    """It has the image's variables and user, and empty folders of its own to write in."""

    def __init__(self, pod, name, image, env=(), volumes=()):
        self.pod, self.folder = pod, pod.folder / name
        self.log = self.folder / "log"
        own = {path: self.folder / Path(path).name for path in ("/tmp", image.home)}
        for each in own.values():
            each.mkdir(parents=True)
        mounts = image.mounts | own | {"/etc/hosts": pod.folder / "hosts"} | dict(volumes)
        env = {"PATH": PATH, "HOME": image.home} | image.env | dict(env)
        options = ["--unshare-user", "--uid", image.user, "--chdir", image.home, "--clearenv"]
        options += [word for each in env.items() for word in ("--setenv", *each)]
        processes = pod.pid if pod.shares_processes else pod.hold(pod.within)
        entering = ["nsenter", "--target", processes, "--net", "--uts", "--ipc", "--pid", "--mount"]
        self._within = [*entering, *confined(mounts, *options, "--tmpfs", "/dev/shm")]

    def start(self, *command):
        self._process = self.pod.stack.enter_context(started([*self._within, *command], self.log))

    def succeeds(self, *command):
        """Run a probe or a hook beside the container's own command, which must still be running."""
        assert self._process.poll() is None, self.log.read_text()
        with started([*self._within, *command], self.log) as process:
            return process.wait(120) == 0

    def stop(self):
        """Signal the container's own command, as a runtime does, and give its exit status."""
        process = self._process
        while process.name() in ("nsenter", "bwrap"):
            [process] = process.children()
        process.terminate()
        return self._process.wait(120)
