"""A report opens with what really ran, and where the time went."""

import pytest
import torch
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend.cli import main
from tests.report.samples import Stack, pieces_of

pytestmark = pytest.mark.usefixtures("no_grad")
X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.block = nn.Linear(8, 8), Stack(1)

    def forward(self, x):
        for _ in range(2):
            if x.sum() > 0:
                x = -x
            x = self.block(self.first(x))
        return x


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 8), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.lstm(x * 2)[0])


def looping():
    return Looping(), (X,)


def recorded(function, *calls):
    with fxsplit.record() as report:
        for args in calls:
            function(*args)
    return report


@pytest.mark.filterwarnings("ignore:.*left a call to the host")
@pytest.mark.parametrize(("large", "share"), [(4, "0%"), (1, "75%")])
def test_calls_that_fell_back_count_for_the_host(large, share):
    fast = torch.compile(lambda ids: ids * 3 % 7, backend="fxsplit")
    calls = [(torch.tensor([1, 1 << (40 if i < large else 4)]),) for i in range(4)]
    assert f"on openvino ({share} of the FLOPs)" in str(recorded(fast, *calls))


def test_an_integer_product_counts_as_a_product():
    a, b = torch.ones(64, 1024, dtype=torch.int8), torch.ones(1024, 1024, dtype=torch.int8)
    options = {"exclude_ops": ["aten._int_mm"], "targets": ["openvino"]}
    report = fxsplit.preview(lambda a, b: torch._int_mm(a, b) * 0.5, (a, b), options=options)
    assert pieces_of(report)[0]["flops"] == 2 * 64 * 1024 * 1024


def test_there_is_no_share_beside_a_function_that_dynamo_gave_up_on():
    fast = torch.compile(Looping(), backend="fxsplit")
    for report in (recorded(fast, (X,)), recorded(fast, (X,))):
        assert "of the FLOPs)" not in str(report) and "forward ran in eager" in str(report)
        assert "if x.sum() > 0:" in str(report) and "Python branches on" in str(report)


def test_a_block_in_which_no_graph_ran_names_the_earlier_break():
    def program(x):
        for _ in range(2):
            if x.sum() > 0:
                x = -x
        return x

    fast = torch.compile(program, backend="fxsplit")
    fast(X)
    assert all(words in str(recorded(fast, (X,))) for words in ("No graph ran", "if x.sum() > 0:"))


@pytest.mark.parametrize(("kind", "layer"), [(Looping, "linear"), (Recurrent, "lstm")])
def test_require_full_fails_for_a_layer_outside_every_graph(kind, layer):
    options, message = {"require_full": True}, rf"{layer} at test_headline.py:\d+"
    with pytest.raises(fxsplit.FxsplitError, match=message):
        fxsplit.preview(kind(), (X,), options=options)


def test_require_full_fails_on_each_call_of_an_accelerated_model():
    class Functional(nn.Linear):
        def forward(self, x):
            for _ in range(2):
                x = nn.functional.linear(x if x.sum() > 0 else -x, self.weight)
            return x

    model = fxsplit.accelerate(Functional(8, 8), {"require_full": True})
    message = r"linear at test_headline.py:\d+"
    for _ in range(2):
        with pytest.raises(fxsplit.FxsplitError, match=message):
            model(X)


def test_require_full_allows_a_break_that_leaves_no_layer_out():
    class Printing(Stack):
        def forward(self, x):
            x = self.layers[0](x)
            print(end="")
            return self.layers[1](x)

    assert pieces_of(fxsplit.preview(Printing(), (X,), options={"require_full": True}))
    assert pieces_of(recorded(fxsplit.accelerate(Printing(), {"require_full": True}), (X,)))


def test_the_command_fails_too(capsys):
    assert main(["preview", f"{__file__}:looping", "--require-full"]) == 1
    assert "outside every graph" in capsys.readouterr().err


def test_a_run_on_the_cpu_opens_with_time_and_leaves_the_link_to_the_full_report():
    fast = torch.compile(Stack(1), backend="fxsplit")
    report = recorded(fast, *((torch.randn(4, 8),) for _ in range(5)))
    opening = str(report).split("\n\n")[0]
    assert all(words in opening for words in ("on engines", "the host's time", "tracing"))
    assert "eager's speed" not in opening
    assert "link" not in str(report) and "a link of" in report.to_text(full=True)


@pytest.mark.parametrize("accelerated", [False, True])
def test_a_recompile_has_its_cause(accelerated):
    model = Stack(1)
    fast = fxsplit.accelerate(model) if accelerated else torch.compile(model, backend="fxsplit")
    report = recorded(fast, (X,), (X[None],))
    first, second = (graph["cause"] for graph in report.to_dict()["time"]["graphs"])
    assert first is None and ("has 3 axes" if accelerated else "rank mismatch") in second
    assert second in str(report)


def test_deeply_nested_json_is_refused_in_a_line(tmp_path, capsys):
    (tmp_path / "deep.json").write_text(deep := "[" * 100_000)
    with pytest.raises(ValueError, match="is not JSON"):
        fxsplit.Report.load(tmp_path / "deep.json")
    with pytest.raises(SystemExit):
        main(["preview", f"{__file__}:looping", "--option", f"targets={deep}"])
    assert "nested too deeply" in capsys.readouterr().err
