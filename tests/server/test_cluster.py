"""The parts of running on Ray that need no cluster. tests/deployment/ray_cluster.py has the rest."""

import io
import zipfile

import pytest

from abreast_server.cluster import packing
from abreast_server.cluster.sizing import shares_of
from abreast_server.serving import source_of
from abreast_server.settings import Settings
from abreast_server.workers.messages import AppModule, AppSource
from abreast_server.workers.pool import StartError

HEAD, SMALL, LARGE, GPUS = {}, {"CPU": 2}, {"CPU": 32}, {"CPU": 96, "GPU": 8}


@pytest.mark.parametrize(
    ("nodes", "settings", "held", "expected"),
    [
        ([HEAD, SMALL, SMALL], {}, {}, (2, 2, 0)),
        ([LARGE, LARGE], {}, {}, (8, 8, 0)),
        ([LARGE, LARGE], {}, {"CPU": 40}, (3, 8, 0)),
        ([LARGE, LARGE], {"workers": 3}, {}, (3, 16, 0)),
        ([LARGE, LARGE], {"threads": 2}, {}, (8, 2, 0)),
        ([HEAD], {}, {}, (1, 1, 0)),
        ([LARGE, GPUS, GPUS], {}, {}, (16, 8, 1)),
        ([GPUS], {}, {"GPU": 3}, (5, 8, 1)),
        ([GPUS], {"workers": 16}, {}, (16, 6, 0.5)),
        ([GPUS], {"device": "cpu"}, {}, (12, 8, 0)),
        ([{"CPU": 2, "GPU": 4}], {}, {}, (4, 0, 1)),
    ],
)
def test_workers_fit_the_cluster(nodes, settings, held, expected):
    free = {name: sum(node.get(name, 0) for node in nodes) - held.get(name, 0) for name in ("CPU", "GPU")}
    assert shares_of(nodes, free, Settings(**settings))[:3] == expected


def test_cuda_needs_a_cluster_with_a_gpu():
    with pytest.raises(StartError, match="has no GPU"):
        shares_of([LARGE], LARGE, Settings(device="cuda"))


def test_a_package_travels_whole_but_for_secrets_and_environments(tmp_path, monkeypatch):
    sent = ["shop/__init__.py", "shop/main.py", "data/weights.pt"]
    for name in [*sent, "key", ".env", ".git/config", "env/pyvenv.cfg", "shop/__pycache__/main.pyc"]:
        (file := tmp_path / "here" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(name)
    (tmp_path / "here/data/alias").symlink_to(tmp_path / "here/key")
    monkeypatch.chdir(tmp_path / "here/data")
    app = AppSource(
        [AppModule("shop.main", str(tmp_path / "here/shop/main.py"))], "service", ["..", "/lib"], []
    )
    package = packing.pack(app, [tmp_path / "here/key"])
    assert sorted(zipfile.ZipFile(io.BytesIO(package.archive)).namelist()) == sorted(sent)
    moved, cwd = packing.unpack(package, app, there := tmp_path / "there")
    assert (moved.modules[0].file, moved.search_path) == (str(there / "shop/main.py"), [str(there)])
    assert (cwd / "weights.pt").read_text() == "data/weights.pt"


def test_a_folder_that_is_too_large_to_send_is_refused(tmp_path):
    (tmp_path / "app.py").touch()
    with open(tmp_path / "data", "wb") as file:
        file.truncate(packing.MOST_BYTES + 1)
    with pytest.raises(StartError, match="a folder of its own"):
        packing.pack(source_of(tmp_path / "app.py"), [])
