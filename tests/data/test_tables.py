import pytest
from PIL import Image

from ovp_jax.data import load_dataset
from ovp_jax.errors import InputError

TABLE = """\
path,label,split
my pets/0.png,cat,train
my pets/1.png,émeu,train
my pets/2.png,cat,val
my pets/3.png,émeu,test
"""


@pytest.fixture
def load_table(tmp_path):
    (tmp_path / "my pets").mkdir()
    for index in range(4):
        Image.new("L", (2, 2), index).save(tmp_path / f"my pets/{index}.png")

    def save_and_load(text, encoding="utf-8"):
        (tmp_path / "pets.CSV").write_bytes(text.encode(encoding))
        return load_dataset(tmp_path / "pets.CSV")

    return save_and_load


def get_value_label_pairs(split):
    return list(zip(split.images[:, 0, 0, 0].tolist(), split.labels.tolist(), strict=True))


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace(",", ";"),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", " , "),
        "\n,,\n" + TABLE.replace("\n", "\n\n,,\n"),
        TABLE.replace("path,label,split", '"Path","LABEL","Split"').replace("val", "Validation"),
        TABLE.replace("/", "\\"),
        TABLE.replace("split", "subset"),
        TABLE.replace("split", "Usage").replace("train", "Training").replace("test", "PublicTest"),
        TABLE.replace("val", "dev").replace("test", "eval"),
        "".join(f"note,{line},\n" for line in TABLE.splitlines()),
    ],
)
def test_csv_dialects_load_identically(load_table, text):
    dataset = load_table(text)
    assert dataset.class_names == ("cat", "émeu")
    assert [*map(get_value_label_pairs, (dataset.train, dataset.validation, dataset.test))] == [
        [(0, 0), (1, 1)],
        [(2, 0)],
        [(3, 1)],
    ]


def test_table_without_split_column_is_split_automatically(load_table, tmp_path):
    dataset = load_table("label,path\n" + "".join(f"{n % 2},{tmp_path}/my pets/{n}.png\n" for n in range(4)))
    assert sorted(dataset.test.labels) == sorted(dataset.train.labels) == [0, 1]
    assert sorted(get_value_label_pairs(dataset.train) + get_value_label_pairs(dataset.test)) == [
        (0, 0),
        (1, 1),
        (2, 0),
        (3, 1),
    ]


@pytest.mark.parametrize(("column", "train", "test"), [("is_valid", "False", "True"), ("is_train", "1", "0")])
def test_boolean_split_column(load_table, column, train, test):
    dataset = load_table(
        TABLE.replace("train", train).replace("val", test).replace("test", test).replace("split", column)
    )
    assert (get_value_label_pairs(dataset.train), get_value_label_pairs(dataset.test)) == (
        [(0, 0), (1, 1)],
        [(2, 0), (3, 1)],
    )


def test_unrelated_column_is_not_a_split_column(load_table):
    dataset = load_table(TABLE.replace("split", "vehicle").replace("val", "bus").replace("test", "train"))
    assert (len(dataset.train), len(dataset.test)) == (2, 2)


def test_file_listed_by_relative_and_absolute_path_is_removed_from_training(load_table, tmp_path, caplog):
    dataset = load_table(TABLE.replace("cat,val", "cat,train") + f"{tmp_path}/my pets/0.png,cat,test\n")
    assert (get_value_label_pairs(dataset.train), get_value_label_pairs(dataset.test)) == (
        [(1, 1), (2, 0)],
        [(3, 1), (0, 0)],
    )
    assert "1 of the 3 train images" in caplog.text


def test_modified_label_invalidates_cache(load_table):
    load_table(TABLE)
    assert get_value_label_pairs(load_table(TABLE.replace("émeu,test", "cat,test")).test) == [(3, 0)]


def test_similar_labels_log_warning(load_table, caplog):
    assert load_table(TABLE.replace("cat,val", "Cat.,train")).class_names == ("Cat.", "cat", "émeu")
    assert "'Cat.' and 'cat'" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "first row must name the columns"),
        ("My pets\n" + TABLE, "starts with 'My pets'"),
        (TABLE.replace("label", "kind"), "no label column, only 'path', 'kind', 'split'"),
        (TABLE.replace("split", "Label"), "more than one label column"),
        ("path,label\n", "lists no images"),
        (TABLE.replace("cat,val", ",val"), "line 4: the label is empty"),
        (TABLE.replace("cat,val", "cat"), "line 4: the split is empty"),
        (TABLE.replace("cat,val", "cat, tabby,val"), "line 4: the row has 4 cells, but the header has 3"),
        (TABLE.replace("cat,val", '"cat,val'), "Check its quotes"),
        (TABLE.replace("test", "tset"), "line 5: 'tset' is not a split. Did you mean 'test'"),
        (
            TABLE.replace("split", "partition").replace("train", "0"),
            "'0' is not a split.*'partition'.*rename",
        ),
        (TABLE.replace("test", "not_train"), "'not_train' is not a split"),
        ("path,label,subset,partition\n", "several columns that may assign splits"),
        (TABLE.replace("3.png", "./0.png"), "line 5: my pets/0.png is also on line 2"),
        (TABLE.replace(".png,cat", ".jpg,cat"), r"0.jpg \(line 2\), my pets/2.jpg \(line 4\)"),
    ],
)
def test_invalid_table_is_rejected(load_table, text, message):
    with pytest.raises(InputError, match=message):
        load_table(text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_encoding_is_rejected(load_table, encoding):
    with pytest.raises(InputError, match="CSV UTF-8"):
        load_table(TABLE, encoding)
