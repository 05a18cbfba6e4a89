import numpy as np
import pytest
import torch
from oracle import BRAIN, PROSTATE, measure, protocol_of, random_tissue, rmse

import verdictmri

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
    pytest.mark.parametrize("table", [PROSTATE, BRAIN], ids=["prostate", "brain"]),
]


def on_both(table, method):
    tissue = random_tissue((5000,), with_axis=table is BRAIN)
    signals = measure(table, tissue, snr=60)
    return tissue, *(verdictmri.fit(signals, protocol_of(table), method, device=name) for name in ("cuda", "cpu"))


def test_a_network_trained_on_the_gpu_gives_the_same_maps_on_the_cpu(table, tmp_path, monkeypatch):
    monkeypatch.setenv("VERDICTMRI_CACHE", str(tmp_path))
    tissue, gpu, cpu = on_both(table, "dl")
    assert rmse(gpu["fic"], tissue["fic"]) < 0.1
    np.testing.assert_allclose(gpu["fic"], cpu["fic"], atol=2e-3)


def test_amico_gives_the_same_maps_on_the_gpu(table):
    signals, options = measure(table, random_tissue((2000,)), snr=60), {"signal_model": "verdict-prostate"}
    gpu, cpu = (verdictmri.fit(signals, protocol_of(table), "amico", device=d, **options) for d in ("cuda", "cpu"))
    np.testing.assert_allclose(gpu["fic"], cpu["fic"], atol=2e-3)
