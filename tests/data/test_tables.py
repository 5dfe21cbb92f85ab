import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jaxdag.data.tables import format_csv, read_covariance, read_table

VALUES = [[1.5, -2.0], [3.0, 0.25]]


def read_string(directory, text, **options):
    path = directory / "table.csv"
    path.write_bytes(text.encode())
    return read_table(path, **options)


@pytest.mark.parametrize(
    "text",
    [
        "x,y\n1.5,-2\n3,0.25\n",
        "\ufeffx,y\r\n1.5,-2\r\n3,0.25",
        "x\ty\n1.5\t-2\n\n3\t0.25\n",
        "x;y\n1,5;-2\n3;0,25\n;\n",
        "sep=;\nx;y\n1.5;-2\n3;0.25\n",
        "x  y\n 1.5  -2\n3 0.25 \n",
        '"x", "y"\n"1.5", "\N{MINUS SIGN}2"\n"3", "2.5e-1"\n',
        "Survey of 2024\n\nx,y,\n1.5,-2,\n3,0.25,\n",
        "# a note\nx,y\n1.5,-2\n# another, note\n3,0.25\n",
        "# x y\n1.5 -2\n3 0.25\n",
        ",x,y\n2,1.5,-2\n7,3,0.25\n",
        ",x,y\nfirst,1.5,-2\nsecond,3,0.25\n",
        ",Unnamed: 0,x,y\n0,0,1.5,-2\n1,1,3,0.25\n",
        "#,x,y\n1,1.5,-2\n2,3,0.25\n",
        "index,x,y\n0,1.5,-2\n1,3,0.25\n",
        '"x" "y"\n"1" 1.5 -2\n"2" 3 0.25\n',
    ],
)
def test_file_formats_give_the_same_table(tmp_path, text):
    frame = read_string(tmp_path, text)
    assert list(frame.columns) == ["x", "y"]
    assert frame.to_numpy().tolist() == VALUES


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1.5,-2\n3,0.25\n", VALUES),
        ("Starts\n1.5,-2\n3,0.25\n", VALUES),
        (",0,1\n0,1.5,-2\n1,3,0.25\n", VALUES),
        ("0,1,2\n0.5,1.5,2.5\n", [[0.5, 1.5, 2.5]]),
        ("0,1\n2,3\n", [[0, 1], [2, 3]]),
        ("0,1", [[0, 1]]),
        ("1.5 -2", VALUES[:1]),
        ("x,y\n1.5,-2", VALUES[:1]),
        ("x,y\n#N/A,1\n2,3\n", [[np.nan, 1], [2, 3]]),
        ("x,y\n1,#VALUE!\n#DIV/0!,3\n4,5\n", [[1, np.nan], [np.nan, 3], [4, 5]]),
        ("x y\n* 1\n2 *\n3 4\n", [[np.nan, 1], [2, np.nan], [3, 4]]),
        ("1,2,3\n4,5,6\n", [[1, 2, 3], [4, 5, 6]]),
        ("x\n1\n2\n", [[1], [2]]),
        ("x,y,z\n1,,\n1,2,3\n", [[1, np.nan, np.nan], [1, 2, 3]]),
    ],
)
def test_short_and_headerless_files_keep_every_row(tmp_path, text, values):
    np.testing.assert_array_equal(read_string(tmp_path, text), values)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "empty"),
        ("x,y\n", "no rows of numbers"),
        ("x,y\n1,2\n\n3,high\n", "column 'y' holds 'high' on line 4"),
        ("x;y\n1,234;2\n3;4\n", "column 'x' holds '1,234' on line 2"),
        ("x,y\n1,2\n3,4,5\n", "line 3 has 3 cells"),
        ("x,y\nkg,m\n1,2\n", "both look like headers"),
        ("x;y\n1.039;2,5\n", "column 'x' has a point on line 2"),
        ("# of cells,y\n1/ml,m\n1,2\n", "both look like headers"),
        ("x,x\n1,2\n", "Two columns are named 'x'"),
        ("0,1\n0.5,0.25\n", "labels or data"),
        ("x,y,z\na,1,b\nc,2,d\n", "'x' holds 'a' on line 2; column 'z' holds 'b' on line 2"),
        ("50\nx,y\n1\n0.5,1\n", "covariance"),
    ],
)
def test_invalid_files_name_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read_string(tmp_path, text)


@pytest.mark.parametrize("header", ["x;y", ";x;y"])
def test_an_unnamed_first_column_is_never_dropped_silently(tmp_path, header):
    text = f"{header}\n0,5;1,5;-2\n7,25;3;0,25\n"
    with pytest.raises(ValueError, match=r"values 0,5, 7,25.* has no name"):
        read_string(tmp_path, text)
    assert read_string(tmp_path, text, ignore=["Unnamed: 0"]).to_numpy().tolist() == VALUES
    with pytest.warns(UserWarning, match=r"Dropped .*values 71, 23.* as a row index"):
        assert (
            read_string(tmp_path, f"{header}\n71;1,5;-2\n23;3;0,25\n").to_numpy().tolist() == VALUES
        )


@pytest.mark.parametrize("header", [None, True])
@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("# rooms;y\n4;2,5\n3;1,5\n", "# rooms"),
        ("# a note\n# of cells\ty\n\n4.5\t2.5\n3.5\t1.5\n", "# of cells"),
        ("#rooms,y\n4,2.5\n3,1.5\n", "#rooms"),
    ],
)
def test_a_number_sign_in_a_column_name_is_kept(tmp_path, text, name, header):
    frame = read_string(tmp_path, text, header=header)
    assert (list(frame), frame["y"].tolist()) == ([name, "y"], [2.5, 1.5])


def test_the_comment_prefix_of_savetxt_is_removed(tmp_path):
    np.savetxt(tmp_path / "t.csv", VALUES, delimiter=",", header="x,y")
    assert list(read_table(tmp_path / "t.csv")) == ["x", "y"]


@pytest.mark.parametrize("columns", [["a", "b"], ["a", "true"], ["a", "b", "c", "true"]])
@pytest.mark.parametrize("spelling", ["True", "TRUE", "true"])
def test_booleans_read_as_in_a_dataframe(tmp_path, columns, spelling):
    flags = {"a": [True, False, True], "b": [False, None, True], "c": [False, False, True]}
    frame = pd.DataFrame(flags | {"true": [0.5, 2, 3]})[columns]
    text = frame.to_csv(index=False).replace("True", spelling)
    pd.testing.assert_frame_equal(read_string(tmp_path, text), frame.astype(float))


def test_covariance_row_labels_must_match_the_columns(tmp_path):
    (tmp_path / "t.csv").write_text(",x,y\nx,4,1\nz,1,2\n")
    with pytest.raises(ValueError, match=r"missing \['y'\], unexpected \['z'\]"):
        read_covariance(tmp_path / "t.csv")


def test_other_encodings_are_rejected(tmp_path):
    (tmp_path / "t.csv").write_text("x,y\n1,2\n", encoding="utf-16")
    with pytest.raises(ValueError, match="not UTF-8"):
        read_table(tmp_path / "t.csv")


def test_ignored_columns_may_hold_text(tmp_path):
    frame = read_string(tmp_path, "x,site,y\n1.5,a,-2\n3,b,0.25\n", ignore=["site"])
    assert frame.to_numpy().tolist() == VALUES


@given(
    arrays(float, st.tuples(st.integers(1, 4), st.just(3)), elements=st.floats(-1e300, 1e300)),
    st.booleans(),
)
def test_a_round_trip_preserves_numbers(tmp_path_factory, values, index):
    path = tmp_path_factory.mktemp("tables") / "t.csv"
    path.write_text(format_csv(pd.DataFrame(values, columns=list("abc")), index=index))
    # Before release 3.1, pandas parses only about 17 digits, leading zeros included.
    is_exact = tuple(map(int, pd.__version__.split(".")[:2])) >= (3, 1)
    tolerance = {"rtol": 0} if is_exact else {"rtol": 1e-12, "atol": 1e-307}
    np.testing.assert_allclose(read_table(path), values, **tolerance)


def test_written_text_is_never_a_formula():
    frame = pd.DataFrame({"=a": ["@b", "c"], "n": [-1.5, 2]}, index=["+d", "e"])
    rows = list(csv.reader(format_csv(frame, index=True).splitlines()))
    assert rows == [["", "'=a", "n"], ["'+d", "'@b", "-1.5"], ["e", "c", "2.0"]]
    assert frame.iloc[0, 0] == "@b"


RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("names", "values"),
    [
        ([2019, 2020, 2021], RNG.normal(size=(4, 3))),
        ([2019, 2020], RNG.normal(2020, 5, size=(40, 2))),
        ([2019, 2020, 2021], RNG.integers(0, 5000, (40, 3))),
        ([7157, 672, 1956], RNG.poisson(30, (40, 3))),
        ([1, 2, 9, 10, 13, 14, 16], RNG.poisson(9, (40, 7))),
        ([400.5, 410.25, 433.1], RNG.random((40, 3))),
    ],
)
def test_a_numeric_header_is_never_parsed_as_data(tmp_path, names, values):
    text = pd.DataFrame(values, columns=names).to_csv(index=False)
    with pytest.raises(ValueError, match=r"line 1 is ambiguous.*--header"):
        read_string(tmp_path, text)
    frame = read_string(tmp_path, text, header=True)
    assert list(frame.columns) == list(map(str, names))
    np.testing.assert_allclose(frame, values)
    np.testing.assert_allclose(read_string(tmp_path, text, header=False), [names, *values])
    np.testing.assert_allclose(read_string(tmp_path, text.partition("\n")[2]), values)


def test_a_quoted_cell_may_have_two_lines(tmp_path):
    text = '"mass\n(kg)",note,y\n1.5,"one\ntwo",-2\n3,,0.25\n'
    frame = read_string(tmp_path, text, ignore=["note"])
    assert frame.to_dict("list") == {"mass\n(kg)": [1.5, 3], "y": [-2, 0.25]}


@pytest.mark.parametrize(
    ("text", "samples"),
    [
        ("50\nx\ty\tz\n4\n0.5\t1\n-1\t0\t2\n", 50),
        ("/covariance\n50\nx y z\n4\n0.5 1\n-1 0 2", 50),
        ("50;;\nx;y;z\n4;;\n0,5;1;\n-1;0;2\n", 50),
        ("50\nx,y,z\n4,0.5,-1\n0.5,1,0\n-1,0,2\n", 50),
        ("x,y,z\n4,0.5,-1\n0.5,1,0\n-1,0,2\n", None),
        (",x,y,z\nx,4,0.5,-1\ny,0.5,1,0\nz,-1,0,2\n", None),
        (",x,y,z\nz,-1,0,2\nx,4,0.5,-1\ny,0.5,1,0\n", None),
        ("variable,x,y,z\nx,4,,\ny,0.5,1,\nz,-1,0,2\n", None),
        ('"x" "y" "z"\n"x" 4 0.5 -1\n"y" 0.5 1 0\n"z" -1 0 2\n', None),
    ],
)
def test_covariance_formats_give_the_same_matrix_and_never_a_table(tmp_path, text, samples):
    with pytest.raises(ValueError, match="holds a covariance"):
        read_string(tmp_path, text, ignore=["y"])
    matrix, sample_size = read_covariance(tmp_path / "table.csv")
    assert (list(matrix.index), list(matrix.columns), sample_size) == (
        list("xyz"),
        list("xyz"),
        samples,
    )
    assert matrix.to_numpy().tolist() == [[4, 0.5, -1], [0.5, 1, 0], [-1, 0, 2]]


def test_a_possible_thousands_point_is_rejected_and_decimals_are_accepted(tmp_path):
    path = tmp_path / "sales.csv"
    path.write_text("x;y\n" + "1.038;839\n960;776\n1.210;1.002\n" * 3)
    with pytest.raises(ValueError, match=r"1\.038 is ambiguous"):
        read_table(path)
    path.write_text("x;y\n" + "1.038;2\n960.5;7.125\n1.210;1.002\n" * 3)
    assert read_table(path).iloc[:2].to_numpy().tolist() == [[1.038, 2], [960.5, 7.125]]
