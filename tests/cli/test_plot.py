"""The chart alone, so that it can be tried on the oldest matplotlib and Ray."""

from matplotlib.image import imread
from support.shell import tqctl


def test_a_plot_is_a_picture_with_something_on_it(testnet, tmp_path):
    tqctl("bench", "tq-normal", "--preset", "smoke", "--ragged", "--plot", "run.png")
    pixels = imread(tmp_path / "run.png")
    assert pixels.min() < pixels.max()
