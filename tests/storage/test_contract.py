"""What every store does: the folder store, and MinIO read openly or with a key."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from neurons.storage import StoreError
from neurons.storage.folder import FolderStore


@pytest.fixture(params=["folder", "public", "private"])
def new_store(request, tmp_path, connect):
    if request.param == "folder":
        names = iter("ab")
        return lambda: FolderStore(tmp_path, next(names))
    settings = request.getfixturevalue(request.param)
    return lambda: connect(settings)


@pytest.fixture
def store(new_store):
    return new_store()


def read(store, key, limit=100, start=0):
    return store.read(store.address, key, limit=limit, start=start, timeout_s=30)


def test_reads_are_ranges_with_a_cap(store):
    store.write("a/b", b"0123456789")
    store.write("empty", b"")
    for limit, start in (3, 0), (3, 8), (10, 0), (2**60, 0), (2**60, 4), (1, 9), (3, 10), (3, 99), (0, 2):
        assert read(store, "a/b", limit, start) == b"0123456789"[start : start + limit]
    assert read(store, "empty") == read(store, "empty", start=5) == b""
    assert read(store, "a/c") is read(store, "a/c", limit=0) is None


def test_a_write_replaces_the_whole_object(store):
    store.write("tip.json", b"the longer one")
    store.write("tip.json", b"short")
    assert read(store, "tip.json") == b"short"


def test_another_node_reads_by_our_address_and_keeps_its_objects_apart(store, new_store):
    other = new_store()
    store.write("a", b"ours")
    assert other.read(store.address, "a", limit=9, timeout_s=30) == b"ours"
    assert (read(other, "a"), other.sizes("")) == (None, {})
    other.delete(["a"])
    assert read(store, "a") == b"ours"


def test_sizes_go_by_prefix_and_delete_passes_over_what_is_absent(store):
    sizes = {"a/1/x": 1, "a/10/x": 2, "a/2": 0, "ab": 3}
    for key, size in sizes.items():
        store.write(key, bytes(size))
    for prefix in "", "a", "a/", "a/1", "a/1/", "a/2", "ab/", "z/y":
        assert store.sizes(prefix) == {key: size for key, size in sizes.items() if key.startswith(prefix)}
    store.delete(iter(["a/1/x", "never", "a/10", "ab", "ab"]))
    store.delete([])
    assert store.sizes("") == {"a/10/x": 2, "a/2": 0}
    assert read(store, "ab") is None


@pytest.mark.parametrize("key", ["../a", "a//b", "", "a?acl", "a\n"])
def test_a_key_cannot_lead_elsewhere(store, key):
    for act in lambda: store.write(key, b""), lambda: read(store, key), lambda: store.delete([key]):
        with pytest.raises(StoreError, match="names no object"):
            act()


def test_a_large_object_comes_back_exactly(store):
    data = random.Random(0).randbytes(17 * 2**20 + 5)
    store.write("large", data)
    assert read(store, "large", 2**60) == data
    assert read(store, "large", len(data) - 9, start=7) == data[7:-2]


def test_a_large_write_in_the_background_disturbs_no_other_call(store):
    data = random.Random(0).randbytes(17 * 2**20)

    def round_trip(key):
        store.write(key, key.encode())
        assert (read(store, key), store.sizes(key)) == (key.encode(), {key: len(key)})
        store.delete([key])

    with ThreadPoolExecutor(8) as pool:
        writes = [pool.submit(store.write, key, data) for key in ("large/0", "large/1")]
        list(pool.map(round_trip, [f"small/{number:02}" for number in range(24)]))
    assert [write.exception() for write in writes] == [None, None]
    assert store.sizes("") == {"large/0": len(data), "large/1": len(data)}
    assert read(store, "large/1", 2**60) == data


def test_map_keeps_order_nests_and_raises_the_earliest_error(store):
    assert store.map(lambda a: store.map(lambda b: a * b, [1, 2]), [3, 5]) == [[3, 6], [5, 10]]
    assert store.map(str, []) == []
    with pytest.raises(KeyError, match="b"):
        store.map({"a": 1}.__getitem__, "abc")
