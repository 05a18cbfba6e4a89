"""Each voxel's measured and fitted signal by shell, for the plots of a scan's page."""

from collections.abc import Mapping

import numpy as np
import torch

from verdictmri.acquisition.echoes import find_echoes
from verdictmri.devices import reproducible
from verdictmri.models.noise import expected_magnitude
from verdictmri.models.prediction import predicted_images
from verdictmri.models.scaling import shared_s0s
from verdictmri.models.signal_model import SignalModel
from verdictmri.preprocess.signals import Signals
from verdictmri.report.scan import ShellSignals
from verdictmri.runtime import chunks, in_threads

_VALUES_AT_A_TIME = 2**21


def shell_signals(
    model: SignalModel, signals: Signals, maps: Mapping[str, np.ndarray], mask: np.ndarray, threads: int
) -> ShellSignals:
    """The fitted signal has the noise floor, as the measured one does. The signals must be in Fortran's order."""
    protocol, noise, rows = signals.protocol, signals.noise, np.flatnonzero(mask.ravel("F"))
    is_used, echoes = shared_s0s(model, protocol)[0], find_echoes(protocol)
    shells = sorted((shell for shell in protocol.shells if is_used[shell.volumes].all()), key=lambda shell: shell.b)
    echo_of = [next(n for n, echo in enumerate(echoes) if shell.volumes[0] in echo.volumes) for shell in shells]
    floor = noise.rician_floor.astype(np.float32).clip(min=1e-9)
    names = [name for name in (*model.bounds, "s0", "axis") if name in maps]
    values = {name: maps[name].reshape(mask.size, *maps[name].shape[3:], order="F") for name in names}
    measured, fitted = np.empty((2, len(shells), len(rows)), np.float32)

    def fill(chunk: slice) -> None:
        own = rows[chunk]
        raw, gain = signals.table.rows(own), noise.gain_of(own)
        predicted = predicted_images(model, protocol, {name: values[name][own] for name in names}, raw).T
        with np.errstate(all="ignore"):
            for number, shell in enumerate(shells):
                b0, floors = signals.baselines.images[echo_of[number], own], floor[shell.volumes, None] * gain
                magnitudes = expected_magnitude(torch.from_numpy(predicted[shell.volumes]), torch.from_numpy(floors))
                measured[number, chunk] = raw.T[shell.volumes].mean(axis=0) / b0
                fitted[number, chunk] = magnitudes.mean(0).numpy() / b0

    with reproducible():
        list(in_threads(fill, chunks(len(rows), max(1, _VALUES_AT_A_TIME // len(protocol))), threads))
    return ShellSignals([shell.b for shell in shells], list(map(str, shells)), measured, fitted)


def means_by_third(
    shells: ShellSignals, main_map: np.ndarray, chosen: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """The shells' measured and fitted means in each third of the chosen voxels of the mask."""
    voxels = np.flatnonzero(chosen & np.isfinite(main_map + shells.measured.sum(axis=0) + shells.fitted.sum(axis=0)))
    thirds = [third for third in np.array_split(voxels[main_map[voxels].argsort(kind="stable")], 3) if len(third)]
    return [(shells.measured[:, third].mean(axis=1), shells.fitted[:, third].mean(axis=1)) for third in thirds]
