"""Each voxel's measured and fitted signal by shell, for the plots of a scan's page."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from verdictmri.acquisition.echoes import find_echoes
from verdictmri.devices import reproducible
from verdictmri.fusion.fused import Fusion
from verdictmri.models.equation import Values
from verdictmri.models.noise import expected_magnitude
from verdictmri.models.prediction import PredictedImages
from verdictmri.models.scaling import shared_s0s
from verdictmri.models.signal_model import SignalModel
from verdictmri.preprocess.signals import Signals
from verdictmri.report.scan import ShellSignals
from verdictmri.runtime import chunks, in_threads

_VALUES_AT_A_TIME = 1_500_000


def shell_signals(
    model: SignalModel, signals: Signals, maps: Mapping[str, np.ndarray], mask: np.ndarray, threads: int
) -> ShellSignals:
    """The fitted signal has the noise floor, as the measured one does. The signals must be in Fortran's order."""
    protocol, noise, rows = signals.protocol, signals.noise, np.flatnonzero(mask.ravel("F"))
    is_used, echoes = shared_s0s(model, protocol)[0], find_echoes(protocol)
    shells = sorted((shell for shell in protocol.shells if is_used[shell.volumes].all()), key=lambda shell: shell.b)
    echo_of = [next(n for n, echo in enumerate(echoes) if shell.volumes[0] in echo.volumes) for shell in shells]
    members = np.stack([np.isin(np.arange(len(protocol)), shell.volumes) for shell in shells])[:, is_used]
    shell_mean = torch.from_numpy(members / members.sum(axis=1, keepdims=True)).float()
    used = torch.from_numpy(np.flatnonzero(is_used))
    floor = torch.from_numpy(noise.rician_floor[is_used].clip(min=1e-9)).float()[:, None]
    predict = PredictedImages(model, protocol, {name: signals.table.flatten(image) for name, image in maps.items()})
    measured, fitted = np.empty((2, len(shells), len(rows)), np.float32)
    fused = Fusion(len(rows))

    def means(values: Values, raw: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
        magnitudes = expected_magnitude(predict(values, raw).T.index_select(0, used), floor * gain)
        return (shell_mean @ raw.T.index_select(0, used)).T, (shell_mean @ magnitudes).T

    def fill(chunk: slice) -> None:
        own = rows[chunk]
        raw, gain = torch.from_numpy(signals.table.rows(own)), torch.as_tensor(noise.gain_of(own)).view(-1)
        b0s = signals.baselines.images.take(own, axis=1)[echo_of]
        with np.errstate(all="ignore"):
            measured[:, chunk], fitted[:, chunk] = (
                mean.numpy().T / b0s for mean in fused(means, predict.values_at(own), raw, gain)
            )

    with reproducible():
        list(in_threads(fill, chunks(len(rows), max(1, _VALUES_AT_A_TIME // max(len(protocol), 100))), threads))
    return ShellSignals([shell.b for shell in shells], list(map(str, shells)), measured, fitted)


def means_by_third(
    shells: ShellSignals, main_map: np.ndarray, chosen: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """The shells' measured and fitted means in each third of the chosen voxels of the mask."""
    voxels = np.flatnonzero(chosen & np.isfinite(main_map + shells.measured.sum(axis=0) + shells.fitted.sum(axis=0)))
    thirds = [third for third in np.array_split(voxels[main_map[voxels].argsort(kind="stable")], 3) if len(third)]
    return [(shells.measured.take(own, 1).mean(axis=1), shells.fitted.take(own, 1).mean(axis=1)) for own in thirds]
