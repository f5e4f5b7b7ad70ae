import pytest


@pytest.fixture
def rides(tmp_path, monkeypatch):
    """A small table in an empty current folder."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rides.csv").write_text("day,city,price\n31/03/2026,Oslo,1.5\n02/03/2026,Lima,2.5\n03/03/2026,Oslo,8\n")
    return "rides.csv"
