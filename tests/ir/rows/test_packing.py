import math

import pytest
import torch
import transformers
from torch import nn

import fxsplit_backend as fxsplit
from tests.ir.rows.encoders import VOCABULARY, WIDTH, Encoder, batch, mean_of_real

LOWEST = torch.finfo(torch.float32).min
RIGHT = "1111111", "1100000", "1110000"
on_openvino = pytest.mark.parametrize("target", ["openvino"])


@pytest.mark.parametrize(("low", "is_written_out"), [(-math.inf, False), (LOWEST, True)])
def test_only_real_tokens_go_through_the_layers(compiled, low, is_written_out):
    fast = compiled(Encoder(low=low, is_written_out=is_written_out))
    for rows in RIGHT, [row[::-1] for row in RIGHT], ("1010101", "0001000", "0110010"):
        fast.equals_eager(*(inputs := batch(*rows)))
        assert set(fast.rows(*inputs)) == {"".join(rows).count("1")}
    assert fast.notes[0]["share_of_work_skipped"] == fast.notes[0]["share_of_tokens"] > 0.4


@pytest.mark.parametrize("low", [-math.inf, LOWEST, -1e9])
@on_openvino
def test_a_text_that_is_all_padding_gives_eagers_result(compiled, low):
    fast = compiled(Encoder(lambda x, _: x[:, 0] * 2, low))
    fast.equals_eager(*batch(*RIGHT))
    assert fast.rows()[0] == 12
    fast.equals_eager(*batch("1110000", "0000000", "0000011"))
    fast.equals_eager(*batch(*["0000000"] * 3))


@pytest.mark.parametrize("low", [-3.0, -1e4])
@on_openvino
def test_a_mask_that_may_let_something_through_has_every_row_computed(compiled, low):
    model = Encoder(low=low)
    model.layers[0].q.weight.data *= 10
    fast = compiled(model)
    fast.equals_eager(*batch(*RIGHT))
    assert set(fast.rows()) == {21}
    assert low > -9e3 or "not low enough" in fast.notes[0]["kept_by"]


@pytest.mark.parametrize("odd", [math.inf, math.nan])
def test_padding_that_is_not_finite_spoils_its_text_as_in_eager(compiled, odd):
    model = Encoder(is_written_out=True)
    model.table.weight.data[0, 3] = odd
    got = compiled(model).equals_eager(*batch(*RIGHT))
    assert got.isnan().any(1).tolist() == [False, True, True]


@on_openvino
def test_weights_with_which_padding_could_overflow_keep_it(compiled):
    model = Encoder()
    model.layers[0].up.weight.data *= 1e18
    model.layers[0].down.weight.data[:, 1:] *= 1e-18
    model.layers[0].down.weight.data[:, 0] *= 1e-1
    fast = compiled(model)
    fast.equals_eager(*batch(*RIGHT))
    assert set(fast.rows()) == {21}
    assert "layers.0.second, where they cannot be shown to stay finite" in fast.notes[0]["kept_by"]


def test_a_bad_id_in_the_padding_raises_eagers_error(compiled):
    fast, (ids, mask) = compiled(Encoder()), batch(*RIGHT)
    fast.equals_eager(ids, mask)
    ids[1, -1] = VOCABULARY
    with pytest.raises(IndexError, match="index out of range"):
        fast.equals_eager(ids, mask)


class Convolved(nn.Conv1d):
    def forward(self, x, mask):
        return mean_of_real(super().forward(x.mT).mT, mask)


@pytest.mark.parametrize(
    ("pool", "reader"),
    [(lambda x, _: x.mean(1), "aten.mean"), (Convolved(WIDTH, WIDTH, 3, padding=1), "aten.convol")],
)
@on_openvino
def test_the_report_names_the_node_that_keeps_the_padding_alive(compiled, pool, reader):
    fast = compiled(Encoder(pool))
    fast.equals_eager(*batch(*RIGHT))
    assert set(fast.rows()) == {21} and fast.notes[0]["kept_by"].startswith(reader)
    assert "which reads the padded positions" in fast.report.to_text()
    assert "skip_padding" not in fast.report.to_text()


@pytest.mark.parametrize(
    ("pool", "rows"),
    [
        (lambda x, mask: x.masked_fill(mask[..., None] == 0, -1e9).amax(1), 12),
        (lambda x, mask: x[torch.arange(3), mask.sum(1) - 1], 12),
        (lambda x, mask: mask[:, None].float() @ x, 12),
        (lambda x, mask: x[:, -1] + mean_of_real(x, mask), 14),
    ],
)
@on_openvino
def test_other_poolings_need_only_their_rows(compiled, pool, rows):
    fast = compiled(Encoder(pool))
    fast.equals_eager(*batch(*RIGHT))
    assert set(fast.rows()) == {rows}


def test_the_last_layer_computes_only_the_token_that_is_read(compiled):
    fast, inputs = compiled(Encoder(lambda x, _: x[:, 0])), batch(*["1111111"] * 3)
    got = fast.equals_eager(*inputs)
    assert got.stride() == (7 * WIDTH, 1)
    assert sorted(fast.rows()) == [3] * 4 + [21] * 5  # The last keys and values are one product.
    assert "picked rows: linear_layers: 4" in fast.report.to_text()


@on_openvino
def test_a_row_that_is_returned_with_the_whole_is_still_a_view_of_it(compiled):
    first, whole = compiled(Encoder(lambda x, _: (x[:, 0], x))).equals_eager(*batch(*RIGHT))
    assert first.data_ptr() == whole.data_ptr()


SMALL = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 64}


@on_openvino
def test_a_vision_transformers_last_layer_computes_its_class_token(compiled):
    config = transformers.ViTConfig(**SMALL, image_size=16, patch_size=4)
    fast = compiled(transformers.ViTForImageClassification(config).eval())
    fast.equals_eager(torch.randn(2, 3, 16, 16))
    assert sorted(fast.rows()) == [2] * 4 + [34] * 5


@pytest.mark.usefixtures("no_grad")
def test_a_prompts_last_layer_computes_one_token_and_all_its_keys():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, vocab_size=50)).eval()
    ids = torch.randint(50, (2, 9))
    want = model(input_ids=ids, logits_to_keep=1)
    with fxsplit.record() as report:
        got = fxsplit.accelerate(model, {"verify": False})(input_ids=ids, logits_to_keep=1)
    torch.testing.assert_close(got.logits, want.logits)
    torch.testing.assert_close(*(x.past_key_values.layers[1].keys for x in (got, want)))
    assert "picked rows: linear_layers: 5" in report.to_text()
