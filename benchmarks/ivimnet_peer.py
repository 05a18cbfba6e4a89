"""Run by peers.py with the Python of an environment that has ivimnet: its optimised network, trained on the signals.

Reads signals.npz in the folder given, and writes the maps and the time of the inference alone to peer.npz.
"""

import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from IVIMNET import deep

folder = Path(sys.argv[1])
given = np.load(folder / "signals.npz")
torch.set_num_threads(1)
torch.manual_seed(0)
settings = SimpleNamespace(net_pars=deep.net_pars("optim"), train_pars=deep.train_pars("optim"))
# Its own rate takes many minutes to converge, and the speed of inference does not depend on it.
settings.train_pars.lr, settings.train_pars.patience = 1e-3, 3
network = deep.learn_IVIM(given["signals"][:20_000], given["b"], settings)
times = []
for _ in range(3):
    signals = given["signals"]
    start = time.perf_counter()
    dt, fp, dp, _ = deep.predict_IVIM(signals, given["b"], network, settings)
    times.append(time.perf_counter() - start)
np.savez(folder / "peer.npz", seconds=min(times), fp=fp, dt=1000 * dt, dp=1000 * dp)
