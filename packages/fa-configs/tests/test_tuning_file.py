"""Reading, merging and replacing the tuning file."""

import json
import os
from dataclasses import replace

import pytest

from fa_configs import DType, HopperForwardKernelConfig
from fa_configs.tuning import MAX_FILE_BYTES, TuningKey, merge_tuning, read_tuning, write_tuning

CONFIG = HopperForwardKernelConfig(DType.BF16, 128, 128, 128)
OTHER = replace(CONFIG, B_c=96)
DENSE, CAUSAL = TuningKey.of(CONFIG, causal=False), TuningKey.of(CONFIG, causal=True)
ENTRY = {"causal": False, "config": str(CONFIG)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "h100.json"


def document(*entries, version=1):
    return json.dumps({"format": "fa-tuning", "version": version, "entries": entries}).encode()


def test_a_merge_replaces_its_own_keys_and_keeps_the_rest(tmp_path):
    path = tmp_path / "new" / "h100.json"
    assert read_tuning(path) == {}
    merge_tuning(path, {DENSE: CONFIG, CAUSAL: CONFIG})
    merge_tuning(path, {CAUSAL: OTHER})
    assert read_tuning(path) == {DENSE: CONFIG, CAUSAL: OTHER}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_by_an_editor_reads_the_same(path, encoding):
    path.write_text(document(ENTRY).decode() + "\r\n", encoding)
    assert read_tuning(path) == {DENSE: CONFIG}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\x89PNG\xff", "not JSON"),
        (document(ENTRY)[:-9], "not JSON"),
        (b"[]", 'lacks "format"'),
        (b" " * (MAX_FILE_BYTES + 1), "larger than"),
        (document(ENTRY, version=2), "has version 2"),
        (document(ENTRY, ENTRY), "entry 2 repeats"),
        (document(ENTRY | {"causal": "yes"}), "entry 1: expected"),
        (document(ENTRY | {"config": f"{CONFIG}+turbo"}), "unknown feature 'turbo'"),
        (document(ENTRY | {"config": str(replace(CONFIG, stages=0))}), "stages must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_is_named_and_never_overwritten(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"h100.json: .*{cause}"):
        merge_tuning(path, {DENSE: CONFIG})
    assert path.read_bytes() == content


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    write_tuning(path, {DENSE: CONFIG})
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        merge_tuning(path, {DENSE: OTHER})
    assert read_tuning(path) == {DENSE: CONFIG}
    assert list(path.parent.iterdir()) == [path]


def test_a_config_cannot_be_filed_under_another_key(path):
    with pytest.raises(ValueError, match="another pass, dtype or d_head"):
        write_tuning(path, {DENSE: replace(CONFIG, dtype=DType.FP16)})
    assert not path.exists()
