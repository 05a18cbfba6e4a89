import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("datasets")

from datasets import Study, program, write_shells  # noqa: E402
from oracle import BRAIN, PROSTATE, measure, random_tissue  # noqa: E402

gc.set_threshold(200_000)  # as the command line does: torch's many lasting objects make each collection slow
settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """Each protocol is trained for once, and the user's own cache is left alone."""
    with pytest.MonkeyPatch.context() as patch:
        base = tmp_path_factory.getbasetemp()
        patch.setenv(
            "VERDICTMRI_CACHE", str(folder := (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")
        )
        yield folder


@pytest.fixture(scope="session")
def reference():
    if not (folder := os.environ.get("VERDICTMRI_REFERENCE_DATA")):
        pytest.skip("VERDICTMRI_REFERENCE_DATA does not name the folder of reference data")
    return Path(folder)


@pytest.fixture
def study(tmp_path):
    return Study(tmp_path)


@pytest.fixture(scope="session")
def prostate():
    """Signals of a crop without background."""
    return measure(PROSTATE, random_tissue((14, 12, 5)), snr=80)


@pytest.fixture(scope="session")
def brain():
    return measure(BRAIN, random_tissue((7, 6, 4), with_axis=True), snr=80)


@pytest.fixture
def shells(study, prostate):
    """The clean prostate dataset, a series per shell, for a test to spoil."""
    return write_shells(study.bids, prostate, PROSTATE)


@pytest.fixture(scope="session")
def clean(tmp_path_factory, prostate):
    """The network's maps of the clean prostate dataset."""
    study = Study(tmp_path_factory.mktemp("clean"))
    write_shells(study.bids, prostate, PROSTATE)
    return study.fit()


@pytest.fixture(scope="session")
def clean_brain(tmp_path_factory, brain):
    study = Study(tmp_path_factory.mktemp("clean_brain"))
    write_shells(study.bids, brain, BRAIN)
    return study.fit()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture
def open_page(browser):
    """Opens a file. Any console message, error or request for something else fails the test."""
    pages, faults = [], []

    def open_file(path, **options):
        pages.append(page := browser.new_page(**options))
        for event in ("console", "pageerror"):
            page.on(event, lambda fault: faults.append(str(fault)))
        page.on("request", lambda to: to.url.startswith((path.as_uri(), "data:", "blob:")) or faults.append(to.url))
        page.goto(path.as_uri())
        page.wait_for_function("document.body.dataset.ready || !document.querySelector('canvas')")
        return page

    yield open_file
    for page in pages:
        page.close()
    assert faults == []


@pytest.fixture
def brief_ivim_training(monkeypatch):
    from verdictmri.networks.architectures.ivim_net import IvimNet

    monkeypatch.setattr(IvimNet, "tuning", IvimNet.tuning._replace(steps=800, batch=256))
