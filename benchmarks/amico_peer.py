"""Run by peers.py with the Python of an environment that has dmri-amico: its SANDI model with VERDICT's atoms.

Reads signals.npz in the folder given, and writes f_ic and the time of the fit alone to peer.npz.
"""

import sys
import time
from pathlib import Path

import amico
import nibabel
import numpy as np

folder = Path(sys.argv[1])
given = np.load(folder / "signals.npz")
nibabel.save(
    nibabel.Nifti1Image(given["signals"].reshape(100, 10, -1, len(given["scheme"])), np.eye(4)), folder / "dwi.nii"
)
np.savetxt(folder / "dwi.scheme", given["scheme"], header="VERSION: STEJSKALTANNER", comments="")

amico.setup()
study = amico.Evaluation(str(folder), ".")
for name, value in {"doDirectionalAverage": True, "doNormalizeSignal": True, "nthreads": 1, "BLAS_nthreads": 1}.items():
    study.set_config(name, value)
study.load_data("dwi.nii", "dwi.scheme", b0_thr=10)
study.set_model("SANDI")
study.model.set(d_is=2e-3, Rs=np.linspace(0.01, 15.1, 17) * 1e-6, d_in=[8e-3], d_isos=[2e-3])
study.set_solver(lambda1=0, lambda2=1e-3)
study.generate_kernels(regenerate=True, ndirs=1)
study.load_kernels()
times = []
for _ in range(3):
    start = time.perf_counter()
    study.fit()
    times.append(time.perf_counter() - start)
np.savez(folder / "peer.npz", seconds=min(times), fic=study.RESULTS["MAPs"][..., 0].ravel())
