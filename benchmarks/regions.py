"""The error of a tumour's median f_ic over many prostates, which tells a fitter's bias from one scan's noise."""

import logging

import numpy as np
from common import PROSTATE, header, row

import verdictmri
from verdictmri.models.choice import ModelChoice
from verdictmri.workflows.benchmark.clinical import (
    EFFECTS,
    clinical_scan,
    clinical_settings,
    organ_regions,
    regional_scores,
)

MODEL, SEEDS = ModelChoice().model_for(PROSTATE), range(31, 55)
CASES = [("none", 20), ("none", 40), ("none", 80), ("averages", 12), ("all", 12), ("all", 20), ("trace", 20)]
FITTERS = {"`fit-dl`": {"method": "dl"}, "`fit-nlls --spatial`": {"method": "nlls", "spatial": True}}


def tumour_errors(effect, snr, seed):
    """One for each fitter."""
    settings = clinical_settings(MODEL, EFFECTS[effect][0], snr, seed)
    signals, protocol, anatomy = clinical_scan(MODEL, PROSTATE, settings)
    errors = []
    for options in FITTERS.values():
        maps = verdictmri.fit(signals, protocol, voxel_size=settings.voxel_size, **options)
        scores = regional_scores(MODEL, maps, np.isfinite(maps["fic"]), anatomy, organ_regions(MODEL))
        errors.append(scores["tumour_bias_fic"])
    return errors


if __name__ == "__main__":
    logging.getLogger("verdictmri").setLevel(logging.ERROR)
    header("Effect", "SNR", *FITTERS)
    for effect, snr in CASES:
        errors = np.transpose([tumour_errors(effect, snr, seed) for seed in SEEDS])
        row(effect, snr, *(f"{own.mean():+.3f} ± {own.std(ddof=1):.3f}" for own in errors))
