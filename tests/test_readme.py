import re
from pathlib import Path

from tests.spies import served


def test_the_examples_run_as_they_stand(tmp_path, monkeypatch, capsys):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    first, *later = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(first, scope := {})
    for example in later:
        exec(example, scope)
    assert served(scope["report"]) == (1, 0)
    assert "_run_on_acc_0" in capsys.readouterr().out and (tmp_path / "plan.html").exists()
