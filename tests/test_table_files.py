"""A label table in the file formats that spreadsheets save."""

import pytest

import keras_convnets as kc
from keras_convnets.data.sources.opening import open_data
from tests.label_tables import PAIRS, SKIN, asked, folder, rows_of, summary, table  # noqa: F401

# ruff: noqa: F811  (the fixtures are imported)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_excels_unicode_text_is_read(encoding, table, folder):
    text = table(SKIN).read_text("utf-8").replace(",", "\t")
    (folder / "t.txt").write_bytes(f"\ufeff{text}".encode(encoding))
    assert summary(open_data(folder / "t.txt")) == summary(open_data(table(SKIN)))


def test_a_workbook_is_read_as_its_csv_file_is(table, folder):
    xlsxwriter = pytest.importorskip("xlsxwriter")

    def workbook(*names):
        with xlsxwriter.Workbook(folder / "t.xlsx") as book:
            book.add_worksheet("Notes").write_row(0, 0, ["Made by", "the clinic"])
            for sheet in map(book.add_worksheet, names):
                sheet.write(0, 0, "Spring batch")
                for line, row in enumerate(rows_of(SKIN), 2):
                    sheet.write_row(line, 1, row)
                sheet.merge_range(3, 4, 4, 4, "merged")
        return folder / "t.xlsx"

    expected = summary(open_data(table(SKIN | {"lesion_id": ["merged"] * 2 + PAIRS[2:]})))
    assert summary(open_data(workbook("Labels"))) == expected
    question, data = asked(workbook("2023", "2024"))
    assert "'2023', '2024'" in question and summary(data) == expected
    (folder / "t.xlsx").write_text("path,label")
    with pytest.raises(kc.UserError, match="not a readable workbook"):
        open_data(folder / "t.xlsx")


def test_a_quote_left_open_in_an_ignored_column_does_not_swallow_rows(folder):
    (folder / "t.csv").write_text('path,label,note\n0.png,a,\n1.png,b,"5 inch\n2.png,a,\n')
    with pytest.raises(kc.UserError, match=r"line 3.*quote left open"):
        open_data(folder / "t.csv")
