import base64
import html
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from tf_robust import Linf, evaluate, write_report
from tf_robust.data import Pool
from tf_robust.report.charts import radius_chart

from . import helpers

NAMES = ["<script>document.title='run'</script>", "a & b", "$x^{$", "[red]猫", '"><img src=x>']


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    model, images, labels = helpers.linear_problem()
    pool = Pool.of(images, labels, NAMES)
    results = evaluate(
        model,
        pool,
        threats=Linf(0.03),
        suite="fast",
        distances=True,
        keep_adversarial=True,
        shifts={NAMES[3]: pool},
    )
    results.corruptions["regenerated"] = {"fog": [0.9, 0.8, 0.7, 0.6, 0.5]}
    folder = tmp_path_factory.mktemp("report")
    write_report(
        results, folder, before=results, histories={"train": [{"loss": 1.0, "accuracy": 0.5}] * 2}
    )
    return folder, results


def test_the_files_and_the_table_agree(report):
    folder, results = report
    content = json.loads((folder / "results.json").read_text())
    assert (content["format_version"], content["examples"], content["classes"]) == (1, 24, NAMES)
    (threat,) = content["threats"]
    robust = np.load(folder / "examples.npz")["robust_linf_0.03"]
    assert threat["robust_accuracy"] == robust.mean()
    assert (
        sum(threat["removed"].values())
        == np.load(folder / "adversarial_linf_0.03.npz")["broken"].sum()
        > 0
    )
    assert f"{robust.mean():.1%}" in str(results)
    assert NAMES[3] in str(results)
    written = {"results.json", "report.html", "summary.md", "examples.npz"}
    assert {path.name for path in folder.iterdir()} == {*written, "adversarial_linf_0.03.npz"}
    assert (content["convention"]["pixels"], content["notes"]) == ("0-1", results.notes)
    held = f"{threat['hold_in_8_bits']} still fool the model as 8-bit files"
    assert held in (folder / "report.html").read_text()


def test_results_from_a_folder_name_each_file(tmp_path):
    model, images, labels = helpers.linear_problem(classes=3)
    folder = helpers.write_folders(tmp_path / "d", np.uint8(images * 255), labels, "abc")
    for path in list(folder.rglob("*.png")):
        path.rename(path.with_name(f"<b>{path.name}"))
    results = evaluate(model, folder, threats=Linf(0.1), suite="pgd", limit=20)
    write_report(results, tmp_path)
    stored = np.load(tmp_path / "examples.npz")
    pixels = np.stack([Image.open(path) for path in stored["path"]]) / 255
    np.testing.assert_equal(np.argmax(model(pixels), 1), stored["prediction"])
    first = Path(stored["path"][results.threats[0].gallery[0].row])
    assert (
        html.escape(f"{first.parent.name}: {first.name}") in (tmp_path / "report.html").read_text()
    )


@pytest.mark.parametrize(
    ("epsilon", "ticks"), [(2 / 255, ["0/255", "1/255", "2/255", "3/255", "4/255"]), (0.2, [])]
)
def test_a_radius_axis_is_written_as_its_threat_is(epsilon, ticks):
    address = radius_chart("", Linf(epsilon), lambda axes: axes.set_xlim(0, 2 * epsilon)).address
    assert re.findall(r">(\d+/255)<", base64.b64decode(address.split(",")[1]).decode()) == ticks


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_page_works_offline_in_a_browser_and_keeps_names_as_text(report):
    folder, results = report
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests = browser.new_page(offline=True, viewport={"width": 400, "height": 800}), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((folder / "report.html").as_uri())
        text = page.inner_text("body")
        assert page.title() == "Robustness report"
        assert all(name in text for name in NAMES)
        assert page.locator(".card b").all_inner_texts() == [
            "100.0%",
            f"{results.robust_accuracy:.1%}",
        ]
        for heading in (
            "Accuracy against ε",
            "What each attack removed",
            "Before training",
            "Clean, Before training",
            "Severity 5",
            "Training",
        ):
            assert heading in text
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
