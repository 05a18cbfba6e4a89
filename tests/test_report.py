"""Pages, in a real browser."""

import nibabel as nib
import numpy as np
import pytest
from datasets import AFFINE, assert_mentions, contents, run, write_image, write_series, write_shells
from oracle import BRAIN, NECK, PROSTATE, measure, random_tissue, tissue_for

CENTRE_OF_GREEN = """canvas => {
  const { data, width, height } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const isGreen = (place) => data[4 * place + 1] > 160 && data[4 * place + 2] < 140;
  const places = [...Array(width * height).keys()].filter(isGreen);
  const mean = (of) => places.reduce((sum, place) => sum + of(place), 0) / places.length;
  return [places.length, mean((place) => (place % width) / width), mean((place) => Math.floor(place / width) / height)];
}"""


@pytest.mark.parametrize("codes", ["RAS", "LAS", "LPI", "SRP"])
def test_a_lesion_on_the_left_shows_beside_the_l_whatever_the_storage_order(study, open_page, codes):
    fic = np.full((12, 10, 7), 0.1)
    fic[1:3, 7:9, 5] = 0.85  # left, front and high
    signals = measure(PROSTATE, {"fic": fic, "fee": 0.9 - fic, "fvasc": 0 * fic + 0.1, "radius": 0 * fic + 7}, 300)
    turn = nib.orientations.ornt_transform(*map(nib.orientations.axcodes2ornt, ("RAS", codes)))
    image = nib.Nifti1Image(signals, np.diag([2.0, 2, 4, 1])).as_reoriented(turn)
    write_shells(study.bids, image.get_fdata(), PROSTATE, affine=image.affine)
    study.fit(command="fit-nlls", report=True)
    page = open_page(study.out / "sub-01_model-verdictprostate_desc-nlls.html")
    canvas = page.locator("#map-fic canvas")
    assert canvas.evaluate(CENTRE_OF_GREEN)[0] == 0
    page.fill("#slice", "5" if "S" in codes else "1")
    count, x, y = canvas.evaluate(CENTRE_OF_GREEN)
    assert (count > 100, x > 0.65, y < 0.35) == (True, True, True)
    assert page.locator("#map-fic .mark").all_inner_texts() == ["R", "L", "A"]
    box, left_mark = canvas.bounding_box(), page.locator("#map-fic .mark", has_text="L").bounding_box()
    assert left_mark["x"] > box["x"] + box["width"] / 2
    canvas.click(position={"x": box["width"] * (x + 0.01), "y": box["height"] * (y + 0.01)})
    assert float(page.inner_text("output[name=fic]").split()[0]) == pytest.approx(0.85, abs=0.03)
    page.select_option("#plane", label="Coronal")
    count, x, y = canvas.evaluate(CENTRE_OF_GREEN)
    assert (count > 100, x > 0.65, y < 0.35) == (True, True, True)


@pytest.mark.parametrize(
    ("model", "table", "panels"),
    [("verdict-brain", BRAIN, "fic adc ficsd radius axis chi2"), ("ivim", NECK, "fp adc dt dp"), ("adc", NECK, "adc")],
)
def test_each_kind_of_report_shows_its_maps_and_facts(study, open_page, model, table, panels):
    signals = measure(table, tissue_for("ivim" if model == "adc" else model, (8, 7, 4))[1], 60)
    signals[3, 3, 2, 1] = np.nan
    write_series(study.bids, "sub-01", signals, table)
    study.fit("--signal-model", model, command="fit-dl" if "brain" in model else "fit-nlls", report=True)
    page = open_page(*study.out.glob("*.html"))
    assert all(page.locator(f"#map-{name} canvas").is_visible() for name in panels.split())
    assert_mentions(page.inner_text("body"), "research use only", "EchoTime in sub-01_dwi.json", "b0 SNR", "Methods")
    dots, dashes = (page.locator(f"#curves {shape}").all() for shape in ("circle", "path[stroke-width]"))
    gaps = [
        float(a.get_attribute("cy")) - float(b.get_attribute("d").split()[1][:-3])
        for a, b in zip(dots[-9:], dashes[-9:], strict=True)
    ]
    assert np.abs(gaps).max() < 8  # of 200 for the whole signal


def test_the_anatomy_is_shown_and_names_stay_text(study, shells, open_page):
    anatomy = np.zeros((28, 24, 10))
    anatomy[:] = np.arange(28)[:, None, None] + 1
    write_image(study.bids / "sub-01/anat/sub-01_acq-<img src=x>_T2w.nii.gz", anatomy, AFFINE / [2, 2, 2, 1])
    study.fit(report=True)
    page = open_page(*study.out.glob("*.html"))
    assert "over sub-01_acq-<img src=x>_T2w.nii.gz" in page.inner_text("body")
    assert page.inner_text("#picture-anatomy figcaption") == "T2w"


def test_a_report_can_be_added_later_and_never_outlives_its_maps(study, shells):
    run("fit-nlls", study.bids, study.out, "--no-report")
    maps = contents(study.out / "sub-01")
    assert not list(study.out.glob("*.html"))
    run("fit-nlls", study.bids, study.out)
    assert (len(list(study.out.glob("*.html"))), contents(study.out / "sub-01")) == (1, maps)
    run("fit-nlls", study.bids, study.out, "--no-report", "--sigma", 5, "--overwrite")
    assert not list(study.out.glob("*.html"))


@pytest.mark.parametrize(
    ("snr", "verdict", "reason"), [(40, "good", "within its limit"), (11, "check", "below 15"), (6, "poor", "below 8")]
)
def test_quality_is_judged_in_the_gland_and_not_in_bright_fat(study, open_page, snr, verdict, reason):
    signals = measure(PROSTATE, random_tissue((40, 40, 3)), snr)
    is_fat = np.hypot(*(np.indices((40, 40, 3))[:2] - 19.5)) > 14
    signals[is_fat] += 5000 * np.where(PROSTATE[:, 1] > 0, 0.6, 1)  # which the model cannot explain
    write_shells(study.bids, signals, PROSTATE)
    study.fit("--sigma", 1000 / snr, "--no-motion-correction", command="fit-nlls", report=True)
    page = open_page(*study.out.glob("*.html"))
    assert page.inner_text("#quality") == f"Quality: {verdict}"
    assert reason in page.inner_text("#quality + ul")
    assert_mentions(
        page.inner_text("#methods"), "was given", "Motion was not corrected", "least squares", "dic = 2 µm²/ms"
    )
    assert "doi:10.1002/nbm.4019" in page.inner_text("#methods + ol")
