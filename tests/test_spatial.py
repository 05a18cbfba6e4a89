"""Pooling neighbours: less noise, and nothing blurred that matters."""

import numpy as np
import pytest
from datasets import assert_same, read_sidecar, write_shells
from oracle import BRAIN, NECK, PROSTATE, degrees_between, measure, protocol_of, rmse

import verdictmri

TISSUE = {"fic": 0.3, "fvasc": 0.1, "radius": 8.0}
WHITE_MATTER = TISSUE | {"dic": 1.5, "dpar": 2.0, "dtra": 0.5}


def uniform(shape, values=TISSUE, more_cells=0.0):
    tissue = {name: np.full(shape, value) for name, value in values.items()}
    tissue["fic"] = tissue["fic"] + more_cells
    return tissue | {"fee": 1 - tissue["fic"] - tissue["fvasc"]}


def fit_both(signals, table, method="dl", **options):
    return [verdictmri.fit(signals, protocol_of(table), method, spatial=s, **options) for s in (False, True)]


def test_a_small_lesion_keeps_its_contrast_and_no_other_appears():
    shape, size = (36, 36, 7), (1.3, 1.3, 5)
    lesion = np.linalg.norm((np.moveaxis(np.indices(shape), 0, -1) - [12, 20.4, 3]) * size, axis=-1) < 4
    truth = uniform(shape, more_cells=0.3 * lesion)  # its T2 is that of its surroundings
    signals = measure(PROSTATE, truth, snr=30)
    reference, maps = fit_both(signals, PROSTATE, "nlls")[0], fit_both(signals, PROSTATE, voxel_size=size)[1]
    assert maps["fic"][lesion].mean() - maps["fic"][~lesion].mean() > 0.8 * 0.3
    assert np.mean(maps["fic"][~lesion] > 0.45) < 0.002
    for name in ("fic", "fee", "radius"):
        assert rmse(maps[name], truth[name]) < rmse(reference[name], truth[name]) / 3
        assert 0.5 < rmse((maps[name] - truth[name]) / maps[f"{name}sd"], 0) < 1.3


@pytest.mark.parametrize("degrees_per_voxel", [3, 10, 90])
def test_turning_fibres_are_not_blurred(degrees_per_voxel):
    angle = np.radians(degrees_per_voxel) * np.indices((14, 10, 6))[0]
    truth = uniform(angle.shape, WHITE_MATTER) | {"axis": np.stack([np.cos(angle), np.sin(angle), 0 * angle], -1)}
    voxelwise, spatial = fit_both(measure(BRAIN, truth, snr=40), BRAIN)
    assert (
        degrees_between(spatial["axis"], truth["axis"]).mean()
        < degrees_between(voxelwise["axis"], truth["axis"]).mean()
    )
    assert all(rmse(spatial[name], truth[name]) < rmse(voxelwise[name], truth[name]) for name in ("fic", "dtra"))


def test_the_noise_floor_is_taken_off():
    truth = uniform((20, 20, 10), more_cells=-0.2)
    maps = fit_both(measure(PROSTATE, truth, snr=12), PROSTATE, "nlls", sigma=1000 / 12)[1]
    assert maps["fic"].mean() == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("method", ["dl", "nlls", "amico", "bayes"])
def test_nothing_leaks_from_bad_voxels_or_past_the_mask(method):
    signals, mask = measure(PROSTATE, uniform((9, 8, 4)), snr=40), np.indices((9, 8, 4))[0] < 6
    signals[2, 2, 2, 5], signals[4, 4, 1, 1] = np.nan, 0
    options = {"mask": mask, "sigma": 25, "spatial": True}
    maps = verdictmri.fit(signals, protocol_of(PROSTATE), method, **options)
    assert np.argwhere(np.isnan(maps["fic"])).tolist() == [[2, 2, 2], [4, 4, 1]]
    signals[~mask] *= 1.03
    assert_same(verdictmri.fit(np.asfortranarray(signals), protocol_of(PROSTATE), method, nprocs=1, **options), maps)


def test_ivim_gains_too_and_a_single_slice_will_do():
    truth = {"fp": np.full((20, 20), 0.15), "dt": np.full((20, 20), 1.2), "dp": np.full((20, 20), 30)}
    voxelwise, spatial = fit_both(measure(NECK, truth, snr=30), NECK, "nlls", signal_model="ivim")
    assert rmse(spatial["fp"], 0.15) < rmse(voxelwise["fp"], 0.15) / 3


def test_the_command_reads_the_voxel_size_and_names_its_maps(study):
    signals = measure(PROSTATE, uniform((12, 12, 5)), snr=30)
    write_shells(study.bids, signals, PROSTATE, affine=np.diag([-1.0, 1, 20, 1]))
    maps = study.fit("--spatial", "--sigma", 33, command="fit-amico")
    assert list(study.out.rglob("*param-fic_desc-amicospatial_dwimap.nii.gz"))
    assert read_sidecar(study.out)["Model"]["Options"]["Spatial"]
    # Slices so far apart are not pooled with one another.
    alone = verdictmri.fit(signals[:, :, 2], protocol_of(PROSTATE), "amico", sigma=33, spatial=True)
    np.testing.assert_allclose(maps["fic"][:, :, 2], alone["fic"], atol=0.01)


def test_a_list_of_voxels_has_no_neighbours(prostate):
    with pytest.raises(verdictmri.InputError, match="spatial needs an image"):
        verdictmri.fit(prostate[0, 0], protocol_of(PROSTATE), spatial=True)
