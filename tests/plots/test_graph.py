import io

import numpy as np
import pandas as pd
import pytest

import jaxdag as jd

CHAIN = np.diag([1.0, -2.0, 0.2], 1)


def get_legend_labels(figure):
    figure.savefig(io.BytesIO(), dpi=30)
    return [text.get_text() for text in figure.legends[0].texts]


def test_a_matrix_is_drawn_above_its_threshold():
    assert get_legend_labels(jd.plot_graph(CHAIN)) == ["1 positive", "1 negative"]
    figure = jd.plot_graph(CHAIN, threshold=0)
    assert len(figure.axes[0].patches) == 3
    assert {"1", "-2", "0.2"} <= {text.get_text() for text in figure.axes[0].texts}


def test_cycles_loops_and_no_edges_are_drawn():
    assert len(jd.plot_graph(np.ones((3, 3))).axes[0].patches) == 9
    assert get_legend_labels(jd.plot_graph(np.zeros((2, 2)))) == []


def test_each_edge_is_compared_with_the_truth():
    learned = np.zeros((4, 4))
    learned[0, 1] = learned[2, 1] = learned[0, 3] = learned[0, 2] = 1
    assert get_legend_labels(jd.plot_graph(learned, CHAIN)) == [
        "1 right",
        "1 reversed",
        "2 extra",
        "1 missing",
    ]


def test_an_undecided_edge_is_neither_right_nor_reversed():
    result = jd.fit([[1.0, 0.5], [0.5, 1.0]], samples=100)
    for truth in ([[0, 1], [0, 0]], [[0, 0], [1, 0]]):
        assert get_legend_labels(jd.plot_graph(result, truth)) == ["1 undecided"]


def test_frames_are_matched_by_their_names_which_stay_text():
    names = [r"$\oops$", "_b", "c", "d"]
    frame = pd.DataFrame(CHAIN, names, names)
    figure = jd.plot_graph(frame.iloc[::-1], frame.iloc[[2, 0, 1, 3], ::-1], threshold=0)
    assert get_legend_labels(figure) == ["3 right"]
    assert [text.get_text() for text in figure.axes[0].texts][:4] == names


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"result": np.zeros((5, 3, 3))}, "one square matrix"),
        ({"result": [[0, np.nan], [0, 0]]}, "missing or infinite"),
        ({"result": CHAIN, "truth": np.eye(2)}, "truth must have shape"),
        ({"result": CHAIN, "names": "ab"}, "one entry for each"),
        ({"result": CHAIN, "threshold": -1}, "threshold"),
        (
            {"result": pd.DataFrame(np.eye(2), ["a", "b"], ["a", "c"])},
            r"missing \['c'\], unexpected \['b'\]",
        ),
        ({"result": np.ones((80, 80))}, "Raise the threshold"),
    ],
)
def test_bad_input_is_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        jd.plot_graph(**arguments)


def test_the_edges_of_a_bootstrap_show_their_frequency():
    result = jd.fit(jd.graphs.simulate([[0, 1], [0, 0]], 200, 0), bootstrap=10)
    assert [text.get_text() for text in jd.plot_graph(result).axes[0].texts] == ["0", "1", "100%"]
