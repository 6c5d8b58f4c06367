from scripts.write_signatures import fresh_files


def test_predict_py_and_the_keywords_are_what_the_schema_gives():
    stale = [path.name for path, text in fresh_files().items() if path.read_text("utf-8") != text]
    assert not stale, "Run `python -m scripts.write_signatures`."
