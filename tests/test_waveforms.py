"""Gradients other than square pulses: their sphere signal, and how protocols and datasets describe them."""

import numpy as np
import pytest
from datasets import assert_mentions, edit_sidecar
from hypothesis import given
from hypothesis import strategies as st
from oracle import apparent_diffusivity, sphere

from verdictmri import InputError, Protocol
from verdictmri.acquisition.waveforms import Waveform
from verdictmri.models.shapes.sphere import restriction

RADII = np.array([0.5, 2, 5, 9, 15, 25])


def attenuation(b, small, big, cycles, rise, diffusivity):
    protocol = Protocol([1000 * b], None, small, big, cycles=cycles, rise_ms=rise)
    return np.exp(-b * diffusivity * restriction(diffusivity / RADII[:, None] ** 2, protocol)[:, 0])


@given(st.integers(4, 40), st.integers(0, 80), st.floats(0.1, 3))
def test_square_pulses_match_the_closed_form(small, gap, diffusivity):
    expected = sphere(1.5, small, small + gap, RADII, diffusivity)
    np.testing.assert_allclose(attenuation(1.5, small, small + gap, 0, 0, diffusivity), expected, atol=1e-5)


@pytest.mark.parametrize(
    "waveform", [(12, 74, 0, 0.9), (10, 12, 0, 5), (40, 45, 1, 0.9), (40, 40, 2, 0.9), (25, 30, 1, 0), (25, 30, 4, 0)]
)
def test_other_waveforms_match_a_double_integral(waveform):
    expected = np.exp(-2 * apparent_diffusivity(*waveform, RADII, 1.56))
    np.testing.assert_allclose(attenuation(2, *waveform, 1.56), expected, atol=3e-5)


def test_b_of_a_cosine_and_of_a_trapezoid():
    assert Waveform(25, 30, 2, 0).squared_moment() == pytest.approx(25**3 / (4 * np.pi**2 * 4), rel=2e-3)
    assert Waveform(12, 74, 0, 1).squared_moment() == pytest.approx(11**2 * (74 - 11 / 3) + 1 / 30 - 11 / 6)


def test_waveforms_tell_shells_apart():
    protocol = Protocol([500] * 4, None, 40, 45, 110, waveform=["pgse", "", "cosine", "cosine"], cycles=[0, 0, 1, 2])
    assert [len(shell.volumes) for shell in protocol.shells] == [2, 1, 1]


@pytest.mark.parametrize(
    ("columns", "cells", "word"),
    [
        ("waveform", "cosine", "cycles"),
        ("waveform", "sine", "sine"),
        ("waveform,cycles", "pgse,2", "pgse"),
        ("cycles", "1.5", "whole"),
        ("cycles,rise_ms", "2,0.9", "rise"),
        ("Frequency (Hz)", "25", "Frequency"),
        ("TM", "30", "TM"),
        ("lobes", "two", "lobes"),
        ("sequence", "OGSE", "sequence"),
        ("epsilon", "0.5 ms", "epsilon"),
    ],
)
def test_what_may_bear_on_the_physics_is_understood_or_refused(tmp_path, columns, cells, word):
    (path := tmp_path / "p.csv").write_text(f"b,small_delta_ms,big_delta_ms,te_ms,{columns}\n500,11.4,31.3,65,{cells}")
    with pytest.raises(InputError, match=f"p.csv.*{word}"):
        Protocol.read(path)


def test_columns_for_the_record_are_passed_over(tmp_path):
    header = "No.,b,small_delta_ms,big_delta_ms,te_ms,G (mT/m),directions,checked by,Notes"
    (path := tmp_path / "p.csv").write_text(f"{header}\n1,500,11.4,31.3,65,44,3,physics,not OGSE")
    assert len(Protocol.read(path)) == 4


def test_a_sidecar_that_contradicts_the_table_is_refused(study, shells):
    edit_sidecar(shells[1500], Waveform="cosine", Cycles=1)
    assert_mentions(study.refusal("--protocol", "relaxation20"), "cycles is 0 in", "but 1 by Waveform")
