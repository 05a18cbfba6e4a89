"""Properties of the readers: what was written is read back, and anything else is read or refused, never a crash."""

import json

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from oracle import table_of

from verdictmri import InputError, Protocol
from verdictmri.io.bids.gradients import read_bvals, read_bvecs
from verdictmri.io.bids.sidecars import Sidecar
from verdictmri.text import MAX_TEXT_BYTES

COLUMNS = ["b", "gx", "gy", "gz", "small_delta_ms", "big_delta_ms", "te_ms"]
newlines, encodings = st.sampled_from(["\n", "\r\n", "\n\n"]), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
words = st.sampled_from(
    [*COLUMNS, "acq", "0", "1", "-1", "30", "0.03", "1e400", "nan", "n/a", "", '"', "#", "1,5", "é"]
)
nearly_tables = st.builds(
    lambda header, rows, mark: "\n".join(mark.join(row) for row in [COLUMNS] * header + rows).encode(),
    st.booleans(),
    st.lists(st.lists(words, min_size=7, max_size=7) | st.lists(words, max_size=8), max_size=4),
    st.sampled_from("\t,; "),
)
json_values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("readers") / "file"


@st.composite
def tables(draw):
    row = st.tuples(st.sampled_from([0, 50, 987, 3000]), st.integers(0, 2), st.integers(50, 200), st.integers(20, 40))
    rows = draw(st.lists(row, min_size=1, max_size=8))
    return np.array([[b, *np.eye(3)[axis] * (b > 0), small / 10, big, 90] for b, axis, small, big in rows])


@given(
    arrays(float, st.tuples(st.integers(1, 6), st.just(3)), elements=st.floats(-1, 1)),
    st.booleans(),
    st.sampled_from([" ", "\t", "   ", ", ", ";"]),
    st.sampled_from([".17g", "+.17E"]),
    newlines,
    encodings,
)
@example(np.arange(9).reshape(3, 3) / 10, False, " ", ".17g", "\n", "utf-8")
def test_gradients_are_read_back_in_any_layout(path, vectors, by_volume, gap, style, newline, encoding):
    def write(matrix):
        path.write_bytes("".join(gap.join(format(v, style) for v in row) + newline for row in matrix).encode(encoding))

    # A 3×3 file can only be read as BIDS defines it.
    write(vectors if by_volume and len(vectors) != 3 else vectors.T)
    np.testing.assert_array_equal(read_bvecs(path, len(vectors)), vectors)
    write(vectors[:, :1] if by_volume else vectors[:, :1].T)
    np.testing.assert_array_equal(read_bvals(path, len(vectors)), vectors[:, 0])


@given(tables(), st.permutations(range(7)), st.sampled_from("\t,; "), st.booleans(), newlines, encodings)
def test_tables_are_read_back_however_they_were_saved(path, table, order, mark, dressed, newline, encoding):
    rows = [[COLUMNS[i] for i in order], *([f"{value:g}" for value in row] for row in table[:, order])]
    if dressed:
        rows = [[f'"{cell.upper()}"' for cell in row] for row in [*rows, [""] * 7]]
    path.write_bytes(newline.join(map(mark.join, rows)).encode(encoding))
    np.testing.assert_allclose(table_of(Protocol.read(path)), table)


@given(tables(), st.booleans(), st.sampled_from([1, 1000]), st.sampled_from(["BigDelta", "LargeDelta"]), encodings)
def test_sidecar_timings_are_read_back_in_either_unit(path, table, as_lists, divisor, big_delta, encoding):
    timings = table[:, 4:].T if as_lists else np.repeat(table[0, 4:, None], len(table), axis=1)
    values = (timings if as_lists else timings[:, 0]) / divisor
    fields = dict(zip(["SmallDelta", big_delta, "EchoTime"], values.tolist(), strict=True))
    path.write_text(json.dumps(fields), encoding)
    notices = []
    np.testing.assert_allclose(Sidecar([path]).timings(len(table), notices).ms[:3], timings)
    assert len(notices) == (3 if divisor == 1 else 0)


@given(st.binary(max_size=30) | nearly_tables)
def test_any_file_is_read_or_refused_by_name(path, content):
    path.write_bytes(content)
    for read in (Protocol.read, lambda p: read_bvals(p, 7), lambda p: read_bvecs(p, 7), lambda p: Sidecar([p])):
        assert all(str(path) in problem for problem in problems_of(read, path))


@given(st.dictionaries(st.sampled_from(["SmallDelta", "BigDelta", "LargeDelta", "EchoTime"]), json_values))
def test_any_sidecar_is_read_or_refused_by_name(path, fields):
    path.write_text(json.dumps(fields))
    assert all(str(path) in problem for problem in problems_of(lambda p: Sidecar([p]).timings(2, []), path))


def problems_of(read, path):
    try:
        read(path)
    except InputError as error:
        return error.problems
    return ()


def test_a_misspelt_timing_column_is_not_passed_over(path):
    path.write_text("b,Small Delta ms,Big Delta ms,ecco\n500,10,30,60")
    with pytest.raises(InputError, match="has no column te_ms;"):
        Protocol.read(path)


def test_an_oversized_text_file_is_refused(path):
    with path.open("wb") as file:
        file.truncate(MAX_TEXT_BYTES + 1)
    with pytest.raises(InputError, match="limit of 16 MiB"):
        Protocol.read(path)
