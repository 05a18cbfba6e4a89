"""Whether the images of a scan can give a model's maps."""

import numpy as np

from verdictmri.models.signal_model import SignalModel
from verdictmri.preprocess.gain import require_one_gain
from verdictmri.preprocess.signals import Signals


def require_suitable_signals(signals: Signals, rows: np.ndarray, model: SignalModel) -> None:
    """`rows` are the voxels to be fitted."""
    if not model.is_log_linear:
        signals.noise.require_floor()
    if model.needs_one_gain:
        require_one_gain(signals, rows, model.name)
