"""A large scan lies in a temporary file and is pooled in slabs. Here the limits are lowered until a small one is."""

import errno
import os
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from datasets import read_sidecar, run
from oracle import PROSTATE, protocol_of

import verdictmri
from verdictmri import large_arrays
from verdictmri.voxel_table import VoxelTable

pytestmark = pytest.mark.skipif(not hasattr(os, "posix_fallocate"), reason="scans stay in memory here")


@pytest.fixture
def all_is_large(monkeypatch, tmp_path):
    def lower_the_limits():
        (folder := tmp_path / "temporary").mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(folder))
        monkeypatch.setattr(large_arrays, "_MOST_IN_MEMORY", 0)
        monkeypatch.setattr("verdictmri.voxel_table._VALUES_AT_A_TIME", 5000)
        monkeypatch.setattr("verdictmri.preprocess.spatial._SLAB_VALUES", 30_000)
        return folder

    return lower_the_limits


@pytest.mark.parametrize("options", [["--predicted"], ["--spatial"]], ids=["levelled", "spatial"])
def test_a_moved_scan_with_a_dropout_gives_the_same_maps(study, all_is_large, options):
    run("simulate", study.bids, "--protocol", "prostate20", "--shape", 36, 36, 12, "--motion", 3, 2)
    image = nib.load(path := sorted(study.bids.glob("sub-01/dwi/*.nii.gz"))[2])
    (data := image.get_fdata())[:, :, 6, 2] *= 0.4
    nib.save(nib.Nifti1Image(data.astype(np.float32), image.affine), path)
    expected, loaded = study.fit(*options), verdictmri.load(study.bids).signals
    assert read_sidecar(study.out)["Dropouts"]
    assert read_sidecar(study.out)["LargestShiftMm"] > 1

    temporary = all_is_large()
    for name, values in study.fit(*options, report=True).items():
        np.testing.assert_allclose(values, expected[name], rtol=1e-4, atol=1e-5, err_msg=name)
    np.testing.assert_array_equal(in_memory := verdictmri.load(study.bids).signals, loaded)
    assert not large_arrays.is_on_disk(in_memory)
    assert not list(temporary.iterdir())


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="memory is read as Linux gives it")
def test_a_scan_on_disk_takes_no_memory_once_it_is_read(all_is_large):
    all_is_large()
    source = np.broadcast_to(np.arange(50, dtype=np.float32), (100, 100, 50, 50))
    before = resident_bytes()
    table = VoxelTable(large_arrays.copy_volumes(source, target=large_arrays.new_volumes(source.shape)))
    assert (table.rows(np.arange(0, len(table), 700)) == np.arange(50)).all()
    assert (table.mean(np.arange(50)) == 24.5).all()
    assert resident_bytes() - before < table.data.nbytes / 5


def test_without_room_on_the_disk_memory_serves(all_is_large, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    all_is_large()
    assert large_arrays.is_on_disk(large_arrays.new_volumes((4, 4, 4, 2)))
    monkeypatch.setattr(os, "posix_fallocate", full)
    assert not large_arrays.is_on_disk(large_arrays.new_volumes((4, 4, 4, 2)))


def test_changes_to_a_callers_own_mapped_file_are_kept(tmp_path, prostate):
    np.save(tmp_path / "signals.npy", np.zeros(prostate.shape, np.float32, order="F"))
    (signals := np.load(tmp_path / "signals.npy", mmap_mode="c"))[:] = prostate
    verdictmri.fit(signals, protocol_of(PROSTATE), "amico")
    np.testing.assert_array_equal(signals, prostate.astype(np.float32))
