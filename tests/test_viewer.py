"""The reading station, in a real browser: what is on screen is what is in the files, after every kind of move."""

import re

import nibabel as nib
import numpy as np
import pytest
from datasets import Study, read_maps, read_table, run, write_image, write_shells
from oracle import PROSTATE, measure, random_tissue
from scipy.spatial.transform import Rotation

SHAPE, LESION = (24, 20, 9), np.s_[15:18, 5:8, 4:7]
# Stored with the slices' axis second, two axes reversed, and turned about all three.
TURN = Rotation.from_rotvec([0.2, -0.15, 0.25]).as_matrix() @ [[-2, 0, 0], [0, -2, 0], [0, 0, 4]]
AFFINE = np.block([[TURN, np.array([[30.0], [12], [-20]])], [np.zeros(3), 1]])
DESKTOP, TABLET = {"width": 1366, "height": 768}, {"width": 768, "height": 1024}
BRIGHT = """canvas => {
  const { data, width, height } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  // Yellow in a map, or light grey in the T2w. Thin lines, such as the crosshair, do not count.
  const isGrey = canvas.closest("#picture-anatomy");
  const isBright = (n) => data[4 * n + 1] > 190 && (isGrey ? data[4 * n + 1] < 250 : data[4 * n + 2] < 130);
  const isInner = (n) => [0, 2, -2, 2 * width, -2 * width].every((step) => isBright(n + step));
  const places = [...Array(width * height).keys()].filter(isGrey ? isInner : isBright);
  const median = (of) => places.map(of).sort((a, b) => a - b)[places.length >> 1];
  return [places.length, median((n) => (n % width) / width), median((n) => Math.floor(n / width) / height)];
}"""


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    study, tissue = Study(tmp_path_factory.mktemp("case")), random_tissue(SHAPE)
    tissue["fic"] *= 0.7
    tissue["fic"][LESION], tissue["radius"][LESION] = 0.85, 8
    tissue["fee"] = 1 - tissue["fic"] - tissue["fvasc"]
    study.signals = measure(PROSTATE, tissue, 300)
    write_shells(study.bids, study.signals, PROSTATE, affine=AFFINE)
    # The T2w is straight and three times as fine, and is brighter in the lesion.
    fine = np.diag([0.7, 0.7, 1, 1])
    fine[:3, 3] = nib.affines.apply_affine(AFFINE, (np.array(SHAPE) - 1) / 2) - 35
    voxels = nib.affines.apply_affine(np.linalg.inv(AFFINE) @ fine, np.moveaxis(np.indices((100, 100, 70)), 0, 3))
    anatomy = np.where((np.abs(voxels - [16, 6, 5]) < 1.5).all(axis=3), 900, 300) + 700 * (voxels[..., 0] < 2)
    write_image(study.bids / "sub-01/anat/sub-01_T2w.nii.gz", anatomy, fine)
    study.maps = study.fit("--no-motion-correction", command="fit-nlls", report=True)
    return study


class Reader:
    def __init__(self, page, case):
        self.page, self.case = page, case

    def voxel(self):
        """The one on show, once its values have been compared with the files."""
        text = self.page.inner_text("#voxel")
        index = tuple(map(int, re.match(r"Voxel (\d+), (\d+), (\d+)", text).groups()))
        mm = [int(number) * (1 if side in "RAS" else -1) for side, number in re.findall(r"([RLAPSI]) (\d+)", text)]
        np.testing.assert_allclose(mm, nib.affines.apply_affine(AFFINE, index), atol=0.501)
        for name, step in {"fic": 0.001, "fvasc": 0.001, "radius": 0.01}.items():
            value, _, sd, *unit = self.page.inner_text(f"output[name={name}]").split()
            expected = [self.case.maps[name + end][index] for end in ("", "sd")]
            assert [float(value), float(sd)] == pytest.approx(expected, abs=0.501 * step)
        assert unit == ["µm"]
        by_shell = self.case.signals[index].reshape(5, 4)
        for kind in ("measured", "fitted"):
            plotted = [float(dot.get_attribute(f"data-{kind}")) for dot in self.page.locator("#plot circle").all()]
            assert plotted == pytest.approx(by_shell[:, 1:].mean(axis=1) / by_shell[:, 0], abs=0.02)
        assert self.page.locator("#values").bounding_box()["y"] >= 0
        return index

    def point(self, pane, x, y):
        box = self.page.locator(f"{pane} canvas").bounding_box()
        return box["x"] + x * box["width"], box["y"] + y * box["height"]

    def lesion_in(self, pane):
        """How many pixels it covers, and where it is on the screen."""
        count, x, y = self.page.locator(f"{pane} canvas").evaluate(BRIGHT)
        assert count > 10
        return count, self.point(pane, x, y)

    def is_in_lesion(self):
        return self.case.maps["fic"][self.voxel()] > 0.75

    def tool(self, name):
        self.page.click(f".tools label:has-text('{name}')")

    def drag(self, *points, **options):
        self.page.mouse.move(*points[0])
        self.page.mouse.down(**options)
        for point in points[1:]:
            self.page.mouse.move(*point, steps=2)
        self.page.mouse.up(**options)

    def touch(self, *moments):
        """Each moment has the place of each finger."""
        session = self.page.context.new_cdp_session(self.page)
        for kind, fingers in zip(["Start", *["Move"] * (len(moments) - 1), "End"], [*moments, []], strict=True):
            points = [{"x": x, "y": y, "id": number} for number, (x, y) in enumerate(fingers)]
            session.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
        self.page.evaluate("new Promise(requestAnimationFrame)")


@pytest.fixture(params=[DESKTOP, TABLET], ids=["1366x768", "768x1024"])
def reader(request, open_page, case):
    page = open_page(next(case.out.glob("*.html")), viewport=request.param, has_touch=True)
    assert page.evaluate("document.documentElement.scrollWidth") <= request.param["width"]
    plot = page.locator("#plot").bounding_box()
    assert plot["y"] + plot["height"] <= request.param["height"]
    return Reader(page, case)


def test_mouse_and_keys(reader):
    page = reader.page
    for pane in ("#main", "#picture-anatomy"):
        page.mouse.click(*reader.point("#main", 0.4, 0.5))
        assert not reader.is_in_lesion()
        page.mouse.click(*reader.lesion_in(pane)[1])
        assert reader.voxel() == (16, 6, 4)
    levels = []
    for key in ["ArrowRight"] * 5 + ["ArrowDown", "PageDown", "ArrowLeft"]:
        page.keyboard.press(key)
        levels.append(reader.voxel()[2])
    assert levels == [5, 6, 7, 8, 8, 7, 6, 5]
    page.mouse.wheel(0, 100)
    page.wait_for_function("document.getElementById('place').textContent === '5 of 9'")
    page.keyboard.press("Shift+ArrowRight")
    assert reader.voxel() == (17, 6, 4)  # to the patient's left
    for plane in ("Coronal", "Sagittal", "Axial"):
        before = reader.voxel()
        page.select_option("#plane", label=plane)
        assert reader.voxel() == before
        for pane in ("#picture-anatomy", "#main"):
            page.mouse.click(*reader.point("#main", 0.35, 0.5))
            page.mouse.click(*reader.lesion_in(pane)[1])
            assert reader.is_in_lesion()
    assert reader.voxel() == (16, 6, 5)


def test_zoom_pan_and_windows_are_shared_and_can_be_reset(reader):
    page, (count, place) = reader.page, reader.lesion_in("#main")
    before = reader.lesion_in("#picture-anatomy")[0]
    page.mouse.move(*place)
    page.keyboard.down("Control")
    for _ in range(3):
        page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    page.keyboard.down("Shift")
    reader.drag(place, (place[0] - 40, place[1] + 30))
    page.keyboard.up("Shift")
    zoomed, moved = reader.lesion_in("#main")
    assert zoomed / count == pytest.approx(4.5, rel=0.1)
    assert reader.lesion_in("#picture-anatomy")[0] > 3.5 * before
    assert moved == pytest.approx((place[0] - 40, place[1] + 30), abs=8)
    page.mouse.click(*moved)
    assert reader.voxel() == (16, 6, 4)

    reader.drag(moved, (moved[0] + 150, moved[1]), button="right")
    assert float(page.input_value("#map-fic .scale input >> nth=1")) > 1.3
    page.fill("#main .scale input >> nth=1", "0.3")
    page.keyboard.press("Enter")
    assert reader.lesion_in("#main")[0] > 3 * zoomed
    assert reader.voxel() == (16, 6, 4)
    page.keyboard.press("r")
    assert reader.lesion_in("#main")[0] == pytest.approx(count, rel=0.1)
    page.locator("#map-chi2").scroll_into_view_if_needed()
    page.mouse.click(*reader.point("#map-chi2", 0.3, 0.6))
    assert not reader.is_in_lesion()


def test_touch(reader):
    count, (x, y) = reader.lesion_in("#main")
    reader.touch([(x, y)])
    assert reader.voxel() == (16, 6, 4)
    reader.touch([(x, y)], [(x - 60, y + 40)], [(x - 130, y + 90)])
    assert not reader.is_in_lesion()
    chosen = reader.voxel()
    reader.touch([(x - 20, y), (x + 20, y)], [(x - 30, y), (x + 30, y)], [(x - 40, y), (x + 40, y)])
    assert (reader.lesion_in("#main")[0] / count, reader.voxel()) == (pytest.approx(4, rel=0.2), chosen)
    reader.tool("Slices")
    reader.touch([(x, y)], [(x, y - 12)], [(x, y - 25)])
    assert reader.voxel() == (*chosen[:2], 6)
    reader.page.tap("#slice-down")
    reader.touch([reader.lesion_in("#picture-anatomy")[1]])
    assert reader.voxel() == (16, 6, 5)


def test_a_drawn_region_has_the_same_voxels_and_statistics_in_group(reader, tmp_path):
    page, (count, (x, y)) = reader.page, reader.lesion_in("#main")
    half = np.sqrt(count) / 2
    square = [(x - half, y - half), (x + half, y - half), (x + half, y + half), (x - half, y + half)]
    reader.tool("Draw")
    reader.drag(*square)
    page.keyboard.press("ArrowUp")
    reader.touch(*([corner] for corner in square))
    page.keyboard.press("ArrowUp")
    reader.drag(*square)
    page.mouse.click(*reader.point("#main", 0.3, 0.5))
    page.click("#undo")
    reader.tool("Erase")
    page.mouse.click(x, y)
    page.fill("#region-name", "left apex")
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(path := tmp_path / "rois" / download.value.suggested_filename)

    expected = np.zeros(SHAPE)
    expected[LESION], expected[16, 6, 6] = 1, 0
    np.testing.assert_array_equal(nib.load(path).get_fdata(), expected)
    np.testing.assert_allclose(nib.load(path).affine, AFFINE, atol=1e-4)
    assert "26 voxels, 0.416 mL" in page.inner_text("#region-size")
    run("group", reader.case.bids, reader.case.out, "--rois", path.parent, "--overwrite")
    rows = {row["param"]: row for row in read_table(reader.case.out / "group/roi_stats.tsv")}
    assert (rows["fic"]["roi"], rows["fic"]["n"]) == ("leftapex", 26)
    for name, step in {"fic": 0.001, "radius": 0.01}.items():
        for statistic in ("median", "q25", "q75", "mean", "sd"):
            shown = float(page.inner_text(f"tr[data-map={name}] td[data-is={statistic}]"))
            assert shown == pytest.approx(rows[name][statistic], abs=step)

    path.rename(path.with_name("sub-01_label-leftapex_mask (1).nii.gz"))
    assert "second download" in run(
        "group", reader.case.bids, reader.case.out, "--rois", path.parent, "--overwrite", status=65
    )


def test_given_regions_are_outlined_tabulated_and_fitted(case, open_page, tmp_path):
    marked = np.zeros(SHAPE)
    marked[LESION] = 1
    write_image(tmp_path / "rois/sub-01_label-index_mask.nii.gz", marked, AFFINE)
    command = ("fit-amico", case.bids, tmp_path / "out", "--no-motion-correction")
    run(*command)
    assert "1 fitted" in run(*command, "--rois", tmp_path / "rois")
    assert "1 skipped" in run(*command, "--rois", tmp_path / "rois")
    page = open_page(next(tmp_path.glob("out/*.html")))
    assert "Voxel 16, 6, 5" in page.inner_text("#voxel")
    name, ml, voxels, fic = page.locator("#lesions td").all_inner_texts()[:4]
    median, fit, low, high = map(float, re.findall(r"[\d.]+", fic))
    assert (name, ml, voxels) == ("index", "0.432", "27")
    assert median == pytest.approx(np.median(read_maps(tmp_path / "out")["fic"][LESION]), abs=0.001)
    assert low <= fit == pytest.approx(0.85, abs=0.03)
    assert fit <= high < low + 0.1
    outlined = page.locator("#main canvas").screenshot()
    page.uncheck("#outlines")
    assert page.locator("#main canvas").screenshot() != outlined
