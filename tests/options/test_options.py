import dataclasses
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from fxsplit_backend.option_parser import parse_options
from fxsplit_backend.options import Options
from fxsplit_backend.targets import Eager


def test_no_options_are_the_defaults_and_cannot_be_changed():
    assert parse_options(None) == parse_options({}) == Options()
    with pytest.raises(dataclasses.FrozenInstanceError):
        parse_options(None).verify = False


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"exclude_op": []}, "no option 'exclude_op'. Did you mean 'exclude_ops'?"),
        ({"zzz": 1}, "The options are: targets, "),
        ({"mode": "default"}, "no option 'mode'"),
        (["verify"], "must be a dict, not list"),
    ],
)
def test_an_unknown_key_is_named_with_the_nearest(given, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        parse_options(given)


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("verify", "false", "True or False"),
        ("skip_fusion", 1, "True or False"),
        ("min_acc_module_size", -1, "0 or more"),
        ("min_acc_module_size", True, "whole number"),
        ("max_acc_splits", "2", "whole number"),
        ("max_acc_splits", -2, "-1 or more"),
        ("on_error", "rais", "Did you mean 'raise'?"),
        ("targets", ["openvin"], "Did you mean 'openvino'?"),
        ("targets", [], "in order of preference"),
        ("targets", {"eager"}, "in order of preference"),
        ("targets", [Eager], "pass an instance"),
        ("targets", [3], "got 3"),
        ("exclude_ops", ["aten.geluu"], "Did you mean 'aten.gelu'?"),
        ("exclude_ops", ["gelu"], "Did you mean 'aten.gelu'?"),
        ("exclude_ops", [nn.GELU], "such as torch.ops.aten.gelu"),
        ("exclude_modules", [nn.GELU()], "path, a glob or a class"),
        ("operator_support", lambda modules, node: True, "OperatorSupportBase"),
        ("non_acc_submodule_name", "on.host", "identifier"),
        ("non_acc_submodule_name", "_run_on_acc_", "other than '_run_on_acc_'"),
        ("report", "plan.pdf", ".html"),
        ("repro_dir", "", "expected a path"),
        ("repro_dir", True, "expected a path"),
    ],
)
def test_a_bad_value_is_an_error_that_names_its_key(key, value, words):
    with pytest.raises(ValueError, match=f"'{key}'.*{re.escape(words)}"):
        parse_options({key: value})


def test_an_operator_may_be_spelt_in_any_usual_way():
    spellings = ["aten.gelu", " aten::gelu", "torch.ops.aten.gelu", torch.ops.aten.gelu]
    assert parse_options({"exclude_ops": spellings}).exclude_ops == {"aten.gelu"}


def test_one_item_stands_for_a_list_of_one():
    options = parse_options({"targets": "eager", "exclude_modules": "head"})
    assert [target.name for target in options.targets] == ["eager"]
    assert options.exclude_modules == ("head",)


def test_a_relative_path_is_fixed_when_it_is_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert parse_options({"repro_dir": Path("faults")}).repro_dir == tmp_path / "faults"


def test_an_unknown_mode_lists_the_known():
    with pytest.raises(ValueError, match=r"no mode 'reduce-overhed'.*'reduce-overhead'"):
        parse_options(None, "reduce-overhed")


def test_torch_compile_checks_options_before_it_asks_a_target():
    class Unasked(Eager):
        def refusal(self, node):
            pytest.fail("the target was asked")

    options = {"targets": [Unasked()], "verfy": False}
    with pytest.raises(Exception, match="Did you mean 'verify'"):
        torch.compile(torch.sin, backend="fxsplit", options=options)(torch.ones(1))
