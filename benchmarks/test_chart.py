import json

from benchmarks.chart import draw


def test_the_chart_shows_each_charted_rows_mean(tmp_path):
    rows = [
        {"title": "first", "ratios": {"a": 0.5, "b": 8}, "is_charted": True, "machine": "a processor"},
        {"title": "second", "ratios": {"a": 3}, "is_charted": False, "machine": "a processor"},
    ]
    (results := tmp_path / "results.json").write_text(
        json.dumps({"benchmarks": [{"extra_info": r} for r in rows]})
    )
    draw([results], picture := tmp_path / "speed.svg")
    assert "first: 2.00" in picture.read_text()
    assert "second" not in picture.read_text()
