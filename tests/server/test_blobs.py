import asyncio
import hashlib
import tempfile
from pathlib import Path

import pytest

from abreast_server.blobs import BlobFolder, BlobStore
from abreast_server.replies import Refusal

MIB = 1 << 20


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield (store := BlobStore(12 * MIB, BlobFolder(12 * MIB)))
    store.close()
    assert not list(tmp_path.iterdir())


def put(store, data, digest=None):
    async def pieces():
        for start in range(0, len(data), 100_000):
            yield data[start : start + 100_000]

    digest = digest or hashlib.sha256(data).hexdigest()
    asyncio.run(store.put(digest, pieces()))
    return digest


def test_the_least_recently_used_is_deleted(store):
    first, second = (put(store, letter * 5 * MIB) for letter in (b"a", b"b"))
    file = Path(store.path(first))
    third = put(store, b"c" * 5 * MIB)
    assert file.read_bytes() == b"a" * 5 * MIB
    assert file.parent.stat().st_mode & 0o077 == 0
    assert {each.name for each in file.parent.iterdir()} == {first, third}
    assert second not in store


def test_a_refused_upload_leaves_nothing_and_replaces_nothing(store):
    file = Path(store.path(put(store, b"true")))
    with pytest.raises(Refusal, match="not the digest"):
        put(store, b"false", file.name)
    with pytest.raises(Refusal, match="too many bytes"):
        put(store, bytes(13 * MIB))
    assert (list(file.parent.iterdir()), file.read_bytes()) == ([file], b"true")


def test_a_killed_servers_folder_is_removed_but_not_a_live_ones(store, tmp_path):
    live = put(store, b"live")
    (stale := tmp_path / "abreast-blobs-stale").mkdir()
    (stale / "blob").touch()
    other = BlobStore(MIB, BlobFolder(MIB))
    put(other, b"other")
    other.close()
    assert store.path(live)
    assert not stale.exists()
