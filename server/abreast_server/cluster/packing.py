"""An app's folder as an archive, for machines that do not have it."""

import io
import os
import site
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path

import msgspec

from abreast_server.workers.messages import AppModule, AppSource
from abreast_server.workers.pool import StartError

MOST_BYTES = 1 << 30


class Package(msgspec.Struct):
    root: str
    cwd: str
    archive: bytes


def pack(app: AppSource, secrets: Collection[Path]) -> Package:
    """The folder from which the app's first module is imported. An installed app is not sent."""
    file = Path(os.path.abspath(app.modules[0].file))
    folders = [Path(os.path.abspath(each)) for each in app.search_path]
    depth = app.modules[0].name.count(".") + (file.stem == "__init__")
    root = next((each for each in file.parents[depth : depth + 1] if each in folders), file.parent)
    installed = str(root) in (*site.getsitepackages(), site.getusersitepackages())
    withheld = {each.resolve() for each in secrets}
    files = [] if installed else [each for each in _files(root) if each.resolve() not in withheld]
    if (size := sum(each.stat().st_size for each in files)) > MOST_BYTES:
        raise StartError(
            f"the app's folder {root} goes to every node, but it holds {size} bytes, over {MOST_BYTES}: "
            "give the app a folder of its own, and load large weights from where the nodes can reach them"
        )
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", strict_timestamps=False) as writer:
        for each in {*files, *([] if installed else [file])}:
            writer.write(each, each.relative_to(root))
    return Package(str(root), os.getcwd(), archive.getvalue())


def unpack(package: Package, app: AppSource, folder: Path) -> tuple[AppSource, Path]:
    """The app as it lies in `folder`, and the working directory that stands for the server's."""
    with zipfile.ZipFile(io.BytesIO(package.archive)) as reader:
        reader.extractall(folder)

    def moved(path: str) -> Path | None:
        whole = Path(os.path.normpath(os.path.join(package.cwd, path)))
        if whole.is_relative_to(package.root) and (here := folder / whole.relative_to(package.root)).exists():
            return here
        return None

    modules = [AppModule(each.name, str(moved(each.file) or each.file)) for each in app.modules]
    search_path = [str(here) for each in app.search_path if (here := moved(each))]
    return AppSource(modules, app.variable, search_path, app.argv), moved(package.cwd) or folder


def _files(root: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        folders[:] = [each for each in folders if _travels(Path(folder, each))]
        yield from (path for each in names if _travels(path := Path(folder, each)) and path.is_file())


def _travels(path: Path) -> bool:
    """Hidden files stay behind, since that is where keys are kept, and so do environments and bytecode."""
    hidden = path.name.startswith(".") or path.name == "__pycache__"
    return not hidden and os.access(path, os.R_OK) and not os.path.exists(path / "pyvenv.cfg")
