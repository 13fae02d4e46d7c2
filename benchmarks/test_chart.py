import json

import pytest

from benchmarks.chart import draw


def saved(path, *rows, machine="a processor"):
    results = [{"extra_info": {"is_charted": True, "machine": machine} | row} for row in rows]
    path.write_text(json.dumps({"benchmarks": results}))
    return path


def test_the_chart_shows_each_charted_rows_mean_and_peaks(tmp_path):
    kernels = saved(
        tmp_path / "kernels.json",
        {"title": "first", "ratios": {"a": 0.5, "b": 8}},
        {"title": "second", "ratios": {"a": 3}, "is_charted": False},
    )
    models = saved(tmp_path / "models.json", {"title": "a step", "peaks": {"PyTorch": 1234 * 2**20}})
    draw([kernels, models], picture := tmp_path / "speed.svg")
    assert all(text in picture.read_text() for text in ("first: 2.00", "a step: PyTorch", "1,234"))
    assert "second" not in picture.read_text()


def test_it_does_not_mix_machines(tmp_path):
    runs = [saved(tmp_path / name, {"title": "a", "ratios": {"a": 1}}, machine=name) for name in "xy"]
    with pytest.raises(SystemExit, match="from one machine"):
        draw(runs, tmp_path / "speed.svg")
