"""The verdict, the comparison of models and the gate."""

import dataclasses
import shlex
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from tf_robust import L2, InputError, Linf, Results, evaluate
from tf_robust.cli import main
from tf_robust.evaluation import ThreatResult, gate
from tf_robust.evaluation.paired import Difference, weakest_classes
from tf_robust.evaluation.verdict import BEFORE_TRAINING, meaning_of
from tf_robust.report.summary import as_markdown

from . import helpers

ARGUMENTS = {"model": ["my model.keras"], "data": ["photos"], "original": ["a.keras"], "epochs": 2}


def made_up(robust, *, right=200, before=None, classes=("cat", "dog"), **fields):
    """Results on 200 images, whose first `right` are correct and first `robust` stand."""
    labels, rows = np.arange(200) % 2, np.arange(200)
    broken_by = np.where(rows < robust, "", "an attack")
    return Results(
        *("m", "d", list(classes), labels, np.where(rows < right, labels, 1 - labels)),
        [ThreatResult(Linf(2 / 255), "fast", "fast suite", broken_by)],
        baselines={} if before is None else {BEFORE_TRAINING: made_up(before)},
        arguments=ARGUMENTS | {"is_hardened": before is not None},
        **fields,
    )


@pytest.mark.parametrize(
    ("results", "said", "command"),
    [
        (made_up(9, right=180), "flipped 95.0%", "train --gin_file=finetune"),
        (made_up(150, before=20), "Training helped.", "--require=robust>=0.68"),
        (made_up(24, before=20), "12.0%, which could be chance", "--epochs=6"),
        (made_up(20, before=60), "Training made the model worse.", "--model=a.keras"),
        (made_up(150, right=170, before=20), "100.0% to 85.0%, a real loss", "evaluate"),
    ],
)
def test_the_verdict_says_what_the_figures_support(results, said, command):
    verdict = results.verdict()
    assert said in " ".join(verdict.sentences)
    assert "up to 2 of its 255 levels" in str(verdict)
    assert command in verdict.command
    _, name, *flags = shlex.split(verdict.command)
    assert main.parse(name, flags)["epsilon"] == ["2/255"]


def test_a_run_for_shifts_leads_with_them():
    results = made_up(0, shifts={"sketch": np.arange(100) < 40}, leads_with_shifts=True)
    assert results.verdict().sentences[0].startswith("On sketch, the model gets 40.0%")
    assert "clearly less than" in results.verdict().sentences[0]


def test_an_l2_threat_is_put_in_levels_and_pixels():
    meaning = meaning_of(L2(2.0), (10, 10, 1))
    assert "by 51 of its 255 levels" in meaning
    assert "turn 4 of the image's 100 values" in meaning


@given(st.integers(0, 30), st.integers(0, 30), st.integers(1, 30))
def test_the_paired_test_is_mcnemars(gained, lost, alike):
    before = np.repeat([False, True, True], [gained, lost, alike])
    after = np.repeat([True, False, True], [gained, lost, alike])
    found = Difference.of("", "", before, after)
    expected = scipy.stats.binomtest(gained, gained + lost).pvalue if gained + lost else 1
    assert found.p_value == pytest.approx(expected)
    assert found.interval[0] <= after.mean() - before.mean() <= found.interval[1]
    assert found.is_real == (found.interval[0] > 0 or found.interval[1] < 0)


def test_a_class_is_called_weak_only_beyond_chance():
    rng, labels = np.random.default_rng(0), np.arange(300) % 10
    assert sum(bool(weakest_classes(labels, rng.random(300) < 0.6)) for _ in range(200)) <= 10
    assert weakest_classes(labels, rng.random(300) < np.where(labels == 4, 0.1, 0.7)) == [4]


@pytest.mark.parametrize(
    ("text", "value", "passed"),
    [
        ("robust>=0.57", 0.57, True),
        (" robust >= 57 %", 0.57, True),
        ("robust>0.57", 0.57, False),
        ("clean_interval.0>=.99", 0.025 ** (1 / 200), False),
        ("threats.0.by_class.dog>=0.5", 0.57, True),
        ("shifts.v1.2>=0.5", 1, True),
        ("shifts.absent<=1", None, False),
        ("threats>=0", None, False),
    ],
)
def test_a_requirement_finds_its_figure_or_fails(text, value, passed):
    results = made_up(114, shifts={"v1.2": np.ones(3, bool)}).checked(gate.requirements(text))
    assert results.checks[0][1:] == (pytest.approx(value), passed)
    assert results.passed == passed


@pytest.mark.parametrize(
    "text", ["robust", "robust=0.5", "robust>=50", "robsut>=0.5", "clean>=0,9"]
)
def test_a_malformed_requirement_is_refused(text):
    with pytest.raises(InputError, match=text):
        gate.requirements(text)


def test_names_stay_text_in_the_markdown():
    name = "a|b <img src=x> [c](http://d.e) @f *g*\n# h"
    results = dataclasses.replace(made_up(9, shifts={name: np.ones(3, bool)}), model=name)
    page = MarkdownIt().enable("table").render(as_markdown(results))
    assert page.count("a|b &lt;img src=x&gt; [c](http://d.e) @f *g* # h") == 3
    assert "@" not in as_markdown(results)


def test_repeated_models_are_compared_on_the_same_images_and_gated(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    strong, images, labels = helpers.linear_problem(classes=2, count=60)
    kernel, bias = strong.get_weights()
    noise = np.random.default_rng(2).normal(size=kernel.shape)
    (weak := helpers.linear(2)).set_weights([kernel + 0.7 * noise, bias - 0.35 * noise.sum(0)])
    weak.save("weak.keras")
    strong.save("strong.keras")
    np.savez("test.npz", image=images, label=labels)
    flags = ["--data=test.npz", "--suite=pgd", "--workdir=out", "--require=clean>=1"]
    both = ["evaluate", "--model=weak.keras", "--model=strong.keras", *flags]
    output = command(*both, "--require=robust>=1", status=3, messages=False)
    assert output.splitlines()[-1].startswith("FAILED: robust>=1")
    assert "strong.keras does better than weak.keras" in output
    found = helpers.results("out")
    wrong = int((np.argmax(weak(images), 1) != labels).sum())
    assert found["baselines"]["weak.keras"]["clean_accuracy"] == 1 - wrong / 60
    assert found["differences"][0]["p_value"] == pytest.approx(2 * 0.5**wrong)
    assert found["threats"][0]["epsilon"] == 2 / 255
    assert Path("out/summary.md").read_text().startswith("## Robustness of strong.keras: FAILED")
    assert evaluate([weak, strong], images, labels, require="clean>=1").passed
