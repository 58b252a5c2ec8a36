import re
from pathlib import Path

import pytest

import fxsplit_backend as fxsplit
from tests.spies import served

README = (Path(__file__).parents[1] / "README.md").read_text()
EMBEDDING, GENERATION, *OFFLINE = re.findall(r"```python\n(.*?)```", README, re.DOTALL)


def test_the_examples_run_as_they_stand(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(OFFLINE), scope := {"fxsplit": fxsplit})
    assert served(scope["report"]) == (1, 0)
    assert "_run_on_acc_0" in capsys.readouterr().out and (tmp_path / "plan.html").exists()


@pytest.mark.slow
def test_the_examples_that_download_a_model_run_on_the_engine():
    scope = {}
    for example in (EMBEDDING, GENERATION):
        with fxsplit.record() as report, fxsplit.warm_up():
            exec(example, scope)
        on_engine, on_host = served(report)
        assert on_engine and not on_host
