"""Builds an image and starts its containers with buildah, so with no Docker engine and no registry."""

import os
import re
import subprocess
from pathlib import Path

from tests.servers import ROOT

# How this machine reaches packages and models. Containers need the same.
_NETWORK_SETTINGS = re.compile(r"PIP_\w+|HF_HUB_(?!CACHE)\w+|SSL_CERT_FILE|REQUESTS_CA_BUNDLE")


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout.strip()


class Container:
    """It shares this machine's network, and keeps all else in `storage`."""

    def __init__(self, storage, base_folder, dockerfile):
        self._buildah = ["buildah", "--storage-driver=vfs", f"--root={storage}/root"]
        self._buildah.append(f"--runroot={storage}/run")
        self._options, variables = ["--isolation=chroot"], []
        for name, value in os.environ.items():
            if _NETWORK_SETTINGS.fullmatch(name):
                if value.startswith("/") and Path(value).exists():
                    self._options.append(f"--volume={value}:/host/{name}:ro")
                    value = f"/host/{name}"
                variables.append(f"--env={name}={value}")

        base = output(*self._buildah, "from", "scratch")
        output(*self._buildah, "add", base, base_folder, "/")
        output(*self._buildah, "config", "--env=PATH=/usr/sbin:/usr/bin", *variables, base)
        output(*self._buildah, "commit", "--rm", base, "localhost/base")
        build = ["build", *self._options, "--pull-never", "--build-arg=BASE=localhost/base"]
        subprocess.run([*self._buildah, *build, "-f", dockerfile, "-t", "localhost/built", ROOT], check=True)
        self._name = output(*self._buildah, "from", "--pull-never", "localhost/built")

    def inspect(self, template):
        return output(*self._buildah, "inspect", "--format", template, self._name)

    def command(self, arguments, environment=None, folders=None):
        """Runs `arguments` inside, as the image's user and without capabilities."""
        options = [f"--env={name}={value}" for name, value in (environment or {}).items()]
        options += [f"--volume={source}:{target}:ro" for source, target in (folders or {}).items()]
        return [*self._buildah, "run", *self._options, "--cap-drop=ALL", *options, self._name, *arguments]
