from packattn import tables


def test_columns_are_as_wide_as_their_widest_cell():
    rows = [["", "backend", "ms"], ["chat", "cuda", "12.5", "fastest"], ["long"]]
    assert tables.aligned(rows, left=2, indent=1).splitlines() == [
        "       backend    ms",
        " chat  cuda     12.5  fastest",
        " long",
    ]


def test_a_row_with_fixed_widths_cuts_no_cell():
    assert tables.row(["cuda", "1.5"], [6, 5, 9]) == "cuda      1.5"
    assert tables.row(["cuda", "not installed", "x"], [6, 5]) == "cuda    not installed  x"


def test_markdown_has_a_rule_under_its_header():
    assert tables.markdown([["", "ms"], ["cuda", "1"]]) == "|  | ms |\n| --- | --- |\n| cuda | 1 |"
