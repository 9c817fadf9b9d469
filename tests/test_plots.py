import numpy as np
import pytest

from ovp_jax._utils import plots


@pytest.mark.filterwarnings("error")  # Matplotlib warns of each glyph that it draws as a box
@pytest.mark.parametrize(
    ("class_names", "expected_labels"),
    [
        (("猫", "狗"), [["猫", "狗"], ["\\u732b", "\\u72d7"]]),  # with and without an installed CJK font
        (("é", "\u24b6"), [["é", "\u24b6"]]),  # of Matplotlib's fonts, only STIX has the second
        (("x" * 30 + "a", "x" * 30 + "b"), [["0: " + "x" * 30, "1: " + "x" * 30]]),
    ],
)
def test_confusion_labels_are_distinguishable(class_names, expected_labels, monkeypatch):
    figures, render_png = [], plots.encode_png
    monkeypatch.setattr(plots, "encode_png", lambda figure: figures.append(figure) or render_png(figure))
    plots.plot_confusion_matrix(np.eye(2, dtype=int), class_names)
    assert [label.get_text() for label in figures[0].axes[0].get_yticklabels()] in expected_labels
