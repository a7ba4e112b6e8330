import pytest

from tests.on_gpu import rows_of_tests

PARTS = {
    "passes": "def test(): assert True",
    "fails": "def test(): assert 'a | b' == ''",
    "crashes": "import os; os.abort()",
    "hangs": "import time; time.sleep(600)",
}


@pytest.mark.slow
def test_each_part_gets_its_row_whatever_becomes_of_the_others(tmp_path):
    for name, text in PARTS.items():
        (tmp_path / f"test_{name}.py").write_text(text)
    rows = rows_of_tests([str(tmp_path / f"test_{name}.py") for name in PARTS], seconds=25)
    assert [row.split(" | ")[1] for row in rows] == ["ok", "**failed**", "**failed**", "**failed**"]
    assert ("1 passed" in rows[0], "::test" in rows[1], "out of time" in rows[3]) == (True, True, True)
