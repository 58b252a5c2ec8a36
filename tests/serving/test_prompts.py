"""A first prompt and one that goes on from a KV cache share a trace, where that is right."""

import copy
import json

import pytest
import torch
import transformers
from torch import nn

import fxsplit_backend as fxsplit
from fxsplit_backend.serving.generation import expected_rows, open_cache
from tests.serving.test_generate import chat, decoder, served

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

CONFIG = transformers.LlamaConfig(
    hidden_size=16, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=2
)


class Small(nn.Module):
    """Is quick to trace. It scales its keys by what `look` makes of the cache."""

    config, dtype, generate = CONFIG, torch.float32, None

    def __init__(self, look=lambda cache: 1, heads=2):
        super().__init__()
        torch.manual_seed(0)
        self.look, self.heads = look, heads
        self.embed, self.layer = nn.Embedding(64, 16), nn.Linear(16, 16)
        self.eval()

    def forward(self, input_ids, cache, attention_mask=None):
        x = self.layer(self.embed(input_ids)) * self.look(cache)
        x = x.unflatten(2, (self.heads, -1)).transpose(1, 2)
        keys, values = cache.update(x, x + 1, 0)
        return (x @ keys.mT).softmax(-1) @ values


def prompts(model, config=CONFIG):
    """The results of a first prompt and a later one, twice, and what each leaves in the cache."""
    found = []
    for batch in (2, 3):
        cache = transformers.DynamicCache(config=config)
        for length in (5, 3):
            ids = torch.arange(batch * length).reshape(batch, length).clone()
            result = model(input_ids=ids, cache=cache)
            found.append([getattr(result, "logits", result), *state_of(cache)])
    return found


def state_of(cache):
    for layer in cache.layers:
        assert type(layer).__module__ == "transformers.cache_utils"
        yield {
            k: v if torch.is_tensor(v) else list(repr(v).encode()) for k, v in vars(layer).items()
        }


def assert_prompts_equal_eagers(model, **options):
    want = prompts(model)
    with fxsplit.record() as report:
        torch.testing.assert_close(prompts(fxsplit.accelerate(model, options)), want)
    return served(report)


@pytest.mark.parametrize("target", ["openvino", "onnxruntime"])
def test_one_graph_serves_both_and_leaves_the_cache_as_eager_does(target):
    assert assert_prompts_equal_eagers(Small(), targets=[target]) == 1


def _resets(cache):
    cache.layers[0].is_initialized = False
    return 1


OWN_WAYS = {
    "length": lambda cache: 2 if cache.get_seq_length() == 0 else 3,
    "truth of the length": lambda cache: cache.get_seq_length() or 0.5,
    "keys": lambda cache: 2 if cache.layers[0].keys is None else cache.layers[0].keys.mean(),
    "flag": lambda cache: 2 + cache.layers[0].is_initialized,
    "reset": _resets,
}


@pytest.mark.parametrize("way", OWN_WAYS)
def test_a_model_that_treats_a_blank_cache_in_its_own_way_still_does(way):
    assert assert_prompts_equal_eagers(Small(OWN_WAYS[way])) <= 2


def test_a_wrong_guess_at_the_heads_only_costs_a_graph():
    assert assert_prompts_equal_eagers(Small(heads=4)) == 2


def test_a_model_whose_code_names_the_class_of_layers_sees_that_class(monkeypatch):
    source = "def look(cache): return 2 + (type(cache.layers[0]) is transformers.DynamicLayer)"
    monkeypatch.setitem(globals(), "look", None)
    exec(source, globals())
    assert assert_prompts_equal_eagers(Small(globals()["look"])) == 2


def test_an_error_leaves_a_blank_cache_blank():
    model, cache = fxsplit.accelerate(Small()), transformers.DynamicCache(config=CONFIG)
    before = list(state_of(cache))
    with pytest.raises(IndexError):
        model(input_ids=torch.tensor([[1, 64]]), cache=cache)
    assert list(state_of(cache)) == before


@pytest.mark.parametrize("kind", [transformers.LlamaConfig, transformers.MistralConfig])
def test_eager_gives_the_same_bits_on_an_open_cache(kind):
    model = decoder(kind, **{"sliding_window": 4} if kind is transformers.MistralConfig else {})

    def opened(input_ids, cache):
        close = open_cache(model, expected_rows(model), {"input_ids": input_ids, "cache": cache})
        assert cache.layers[0].past_keys is not None
        result = model(input_ids, past_key_values=cache)
        close()
        return result

    want = prompts(lambda input_ids, cache: model(input_ids, past_key_values=cache), model.config)
    torch.testing.assert_close(prompts(opened, model.config), want, atol=0, rtol=0)


def test_a_saved_prompt_is_made_up_as_it_was_given(saved, upgraded, work):
    saved(model := Small(), prompts)
    [record] = model.forward.accelerator.history.records
    assert "fxsplit" not in json.dumps(record.description)
    want = prompts(Small())
    model, told = upgraded(Small(), on_miss="raise")
    assert "1 call(s)" in told and "may compile" not in told
    with work():
        torch.testing.assert_close(prompts(model), want)


@pytest.mark.slow
@pytest.mark.usefixtures("waiting")
@pytest.mark.parametrize("target", ["openvino", "onnxruntime"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (transformers.GPT2Config, {"num_key_value_heads": 4}),
        (transformers.MistralConfig, {}),
        (transformers.Gemma2Config, {"num_hidden_layers": 2, "head_dim": 16}),
    ],
)
def test_other_decoders_chat_on_two_graphs(kind, settings, target):
    want = chat(model := decoder(kind, **settings))
    with fxsplit.record() as report:
        assert chat(fxsplit.accelerate(model, {"targets": [target]})) == want
    assert served(report) == 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This CPU has no VNNI")
def test_int8_that_was_calibrated_on_first_prompts_serves_later_ones():
    model = decoder(width=256)
    eager = copy.deepcopy(model)

    def turns(model, start):
        cache, ids = transformers.DynamicCache(config=model.config), torch.arange(9)[None] + start
        return (model(input_ids=ids + n, past_key_values=cache).logits for n in (0, 9))

    fxsplit.accelerate(model, {"precision": "int8"})
    with fxsplit.warm_up():
        for start in (1, 50, 100):
            next(turns(model, start))
    with fxsplit.record() as report:
        got, want = list(turns(model, 200)), list(turns(eager, 200))
    torch.testing.assert_close(got, want, atol=0.1, rtol=0.1)
    assert served(report) == 1
