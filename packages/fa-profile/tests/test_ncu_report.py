import sys

import pytest

from fa_profile import InputError, read_ncu_profile

# The file's header, then one block whose header announces a payload of three bytes.
FRAMING = b"NVR\0" + b"\2\0\0\0\x08\x07" + b"\2\0\0\0\x28\x03" + b"abc"


@pytest.mark.parametrize("missing_bytes", range(1, 9))
def test_a_cut_report_is_refused(tmp_path, missing_bytes):
    path = tmp_path / "cut.ncu-rep"
    path.write_bytes(FRAMING[:-missing_bytes])
    with pytest.raises(InputError, match="truncated"):
        read_ncu_profile(path)


def test_a_missing_reader_is_explained(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ncu_report", None)
    path = tmp_path / "whole.ncu-rep"
    path.write_bytes(FRAMING)
    with pytest.raises(InputError, match="pip install ncu-report"):
        read_ncu_profile(path)
