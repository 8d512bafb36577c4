import re
from pathlib import Path

import numpy as np
from synthetic import writing


def test_the_snippets_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with writing("runs/a") as run:
        for step, replica in np.ndindex(6, 2):
            where = {"step": step, "replica": replica, "epoch": step // 3}
            x = 100 * step + 10 * replica + np.arange(4.0)[:, None]
            run.tap("batch/x", x, **where)
            run.tap("attention/weights", np.full((4, 5), 0.2), dims=("example", "token"), **where)
            run.tap("y_pred", 2 * x, **where)
            run.tap("batch/loss", -abs(x[:, 0] - 412), **where)
    page = (Path(__file__).parents[2] / "docs/guides/reading.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert "4 1 [412.]" in capsys.readouterr().out.splitlines()
