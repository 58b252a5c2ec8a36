"""transformers' own `generate`, on small models with random weights."""

import copy
import operator
import pickle

import pytest
import torch
import transformers

import fxsplit_backend as fxsplit
from fxsplit_backend.frontend.guards import managers
from fxsplit_backend.graph.values import CACHE
from fxsplit_backend.kv_cache import buffers
from fxsplit_backend.precision.tokens import next_token
from fxsplit_backend.runtime.worker import WORKER

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

SIZES = {"vocab_size": 512, "pad_token_id": 0, "eos_token_id": None, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 256}


def decoder(kind=transformers.LlamaConfig, width=64, **settings):
    torch.manual_seed(0)
    config = kind(hidden_size=width, **{**SIZES, **HEADS, **settings})
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def chat(model):
    draw, found = torch.Generator().manual_seed(1), []

    def say(*shape, after=None, padding=0, **settings):
        ids = torch.randint(1, 512, shape, generator=draw)
        if after is not None:
            ids, settings["past_key_values"] = torch.cat([after[0], ids], 1), after.past_key_values
        mask = torch.ones_like(ids)
        mask[0, :padding] = 0
        settings |= {"max_new_tokens": 10, "do_sample": False, "return_dict_in_generate": True}
        found.append(model.generate(ids, attention_mask=mask, **settings))
        return found[-1]

    say(1, 7, after=say(1, 9))
    say(3, 11, padding=4)
    say(2, 5, num_beams=3)
    say(1, 1)
    return [result.sequences.tolist() for result in found]


def served(report):
    graphs = report.to_dict()["graphs"]
    calls = [piece["calls"] for graph in graphs for piece in graph["pieces"]]
    assert all(count["engine"] and not count["host"] for count in calls)
    return len(graphs)


@pytest.mark.usefixtures("waiting")
def test_two_graphs_serve_any_chat_and_can_be_saved(file, openvino_programs):
    model = decoder()
    want, twin = chat(model), copy.deepcopy(model)
    with fxsplit.record() as report:
        assert chat(fxsplit.accelerate(model)) == want
    assert served(report) == 2 and sum(not p.caches for p in openvino_programs) == 1
    fxsplit.save(model, file)
    with fxsplit.record() as report:
        assert chat(fxsplit.load(twin, file, {"on_miss": "raise"})) == want
    assert served(report) == 2


def test_generate_appends_in_place_and_a_kept_chat_is_safe_from_its_branches(monkeypatch):
    def logits(model):
        with torch.inference_mode():
            kept = model(torch.arange(1, 9)[None]).past_key_values
            model(torch.tensor([[5]]), past_key_values=kept)
        with torch.no_grad():
            model(torch.tensor([[6]]), past_key_values=kept)
            kept.layers[0].keys.mul_(2)
            branch = copy.copy(kept)
            branch.layers = list(map(copy.copy, kept.layers))
            model(torch.tensor([[7]]), past_key_values=branch)
            branch.layers[0].values[:, :, :6] = 0
            return [model(torch.tensor([[8]]), past_key_values=c).logits for c in (kept, branch)]

    want = logits(model := decoder())
    with fxsplit.record() as report:
        torch.testing.assert_close(logits(fxsplit.accelerate(model)), want)
        moves, move = [], buffers._moved
        monkeypatch.setattr(buffers, "_moved", lambda given: moves.append(1) or move(given))
        model.generate(torch.arange(1, 9)[None], max_new_tokens=20)
    assert served(report) and len(moves) == (1 if torch.__version__ >= "2.13" else 19)


@pytest.mark.slow
@pytest.mark.usefixtures("waiting")
def test_a_sliding_window_gives_eagers_tokens():
    model = decoder(transformers.MistralConfig, sliding_window=14)
    want = chat(model)
    with fxsplit.record() as report:
        assert chat(fxsplit.accelerate(model)) == want
    assert served(report) <= 4


@pytest.mark.slow
def test_prompt_lookup_stays_on_the_engine():
    model, ids = decoder(), torch.arange(1, 6).repeat(1, 4)
    settings = {"max_new_tokens": 25, "prompt_lookup_num_tokens": 3}
    want = model.generate(ids, **settings)
    with fxsplit.record() as report:
        assert torch.equal(fxsplit.accelerate(model).generate(ids, **settings), want)
    assert served(report)


@pytest.mark.parametrize(
    "dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_only_a_steps_graph_has_a_copy_of_half_weights(dtype, openvino_programs, tmp_path):
    model, ids = decoder(width=512, vocab_size=8500).to(dtype), torch.arange(1, 9)[None]
    twin = copy.deepcopy(model)

    def logits(model):
        made = model.generate(
            ids, max_new_tokens=3, output_logits=True, return_dict_in_generate=True
        )
        return made.logits

    def copied(program):
        weights = (v.inputs[1] for v in program.values() if v.op == "matmul")
        return sum(w.attrs["array"].nbytes for w in weights if w.op == "constant")

    want = logits(model)
    with fxsplit.record() as report:
        torch.testing.assert_close(logits(fxsplit.accelerate(model)), want, atol=0.03, rtol=0.03)
    layers = sum(m.weight.nbytes for m in model.modules() if isinstance(m, torch.nn.Linear))
    assert served(report) == 2 and list(map(copied, openvino_programs)) == [0, layers]
    widened = [value.attrs["array"].size for value in openvino_programs[0].shared()]
    assert max(widened) < model.lm_head.weight.numel()
    fxsplit.save(model, tmp_path / "half")
    assert (tmp_path / "half").stat().st_size < 1.2 * layers + 2 * model.lm_head.weight.nbytes
    got = logits(fxsplit.load(twin, tmp_path / "half", {"on_miss": "raise"}))
    torch.testing.assert_close(got, want, atol=0.03, rtol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.filterwarnings("ignore:This CPU has no VNNI")
def test_the_report_says_what_a_precision_does_to_the_next_token(precision):
    model = fxsplit.accelerate(decoder(width=256), {"precision": precision})
    with fxsplit.warm_up():
        for start in (1, 50, 100):
            model.generate(torch.arange(start, start + 8)[None], max_new_tokens=8)
    with fxsplit.record() as report:
        model.generate(torch.arange(1, 9)[None], max_new_tokens=3)
    assert served(report) == 2
    for graph in report.to_dict()["graphs"]:
        note = graph["pieces"][0]["notes"]["precision"]
        assert note["used"] == precision and 0 < note["next_token_kl"] < 0.05


def test_the_next_tokens_divergence_is_from_pytorchs_distribution():
    got, want = torch.tensor([[[0.25, 0.75]], [[0.6, 0.4]]]).log()
    found = next_token(torch.cat([got, want]), torch.cat([want, want]))
    assert found == pytest.approx({"next_token_kl": 0.2738 / 2, "next_token_agreement": 0.5}, 1e-3)


def test_tied_weights_do_not_make_each_token_read_the_model_again(monkeypatch):
    model, made, watch = fxsplit.accelerate(decoder(tie_word_embeddings=True)), [], managers.Watch
    ids = torch.randint(1, 512, (1, 6))
    for _ in range(2):
        model.generate(ids, max_new_tokens=4)
    monkeypatch.setattr(managers, "Watch", lambda *args: made.append(args) or watch(*args))
    with fxsplit.record() as report:
        model.generate(ids, max_new_tokens=4)
    assert served(report) == 2
    assert not made


def test_a_step_is_built_for_one_chat_until_a_batch_comes(openvino_programs, tmp_path):
    model = decoder()
    eager, twin = copy.deepcopy(model), copy.deepcopy(model)

    def batches():
        return [p.result_ports[0].engine_shape[0] for p in openvino_programs if p.caches]

    def talk(model, *sizes):
        with fxsplit.record() as report:
            for size in sizes:
                settings = {"inputs": torch.randint(1, 512, (size, 6)), "max_new_tokens": 4}
                assert torch.equal(model.generate(**settings), eager.generate(**settings))
        assert served(report) == 2

    talk(fxsplit.accelerate(model), 1, 1)
    assert batches() == [1]
    fxsplit.save(model, tmp_path / "one")
    for each in (model, fxsplit.load(twin, tmp_path / "one", {"on_miss": "raise"})):
        talk(each, 1)
        openvino_programs.clear()
        with fxsplit.record() as report:
            settings = {"inputs": torch.randint(1, 512, (3, 6)), "max_new_tokens": 2}
            assert torch.equal(each.generate(**settings), eager.generate(**settings))
        assert "its engine is being built" in str(report)
        WORKER.join()
        talk(each, 3, 1, 2)
        assert batches() == [-1]


def test_a_static_cache_gives_eagers_tokens_also_after_loading(openvino_programs, tmp_path):
    model, ids = decoder(), torch.arange(1, 9)[None]
    twin, settings = copy.deepcopy(model), {"max_new_tokens": 9, "cache_implementation": "static"}
    want = copy.deepcopy(model).generate(ids, **settings)
    with fxsplit.record() as report:
        assert torch.equal(fxsplit.accelerate(model).generate(ids, **settings), want)
    assert served(report) == 2
    assert "scatter" not in [value.op for value in openvino_programs[-1].values()]
    fxsplit.save(model, tmp_path / "static")
    fxsplit.load(twin, tmp_path / "static", {"on_miss": "raise"})
    assert torch.equal(twin.generate(ids, **settings), want)


@pytest.mark.parametrize("is_a_part", [False, True])
def test_generate_does_not_compile_an_accelerated_model_itself(is_a_part, monkeypatch, tmp_path):
    def on_any_device(**settings):
        config = transformers.CompileConfig(**settings)
        config._compile_all_devices = True  # As on a GPU.
        return config

    def inner(thing):
        return thing[0] if is_a_part else thing

    def generate(thing, **settings):
        settings = {"cache_implementation": "static", "compile_config": on_any_device(**settings)}
        return inner(thing).generate(torch.arange(1, 9)[None], max_new_tokens=4, **settings)

    compiled = []
    monkeypatch.setattr(torch, "compile", lambda call, **_: compiled.append(call) or call)
    thing = torch.nn.Sequential(decoder()).eval() if is_a_part else decoder()
    want = generate(copy.deepcopy(thing))
    assert compiled.pop()
    fxsplit.accelerate(thing)
    if not is_a_part:
        with fxsplit.record() as report:
            assert torch.equal(generate(thing), want)
            assert torch.equal(generate(copy.deepcopy(thing)), want)
        assert served(report) and not compiled
    for each in (thing, copy.copy(thing), copy.deepcopy(thing)):
        assert inner(each).get_compiled_call(None).__self__ is inner(each) and not compiled
    with pytest.warns(fxsplit.FxsplitWarning, match="compile_config has no effect"):
        inner(thing).get_compiled_call(on_any_device(mode="max-autotune"))
    assert b"fxsplit" not in (pickled := pickle.dumps(thing))
    assert "get_compiled_call" not in vars(inner(pickle.loads(pickled)))
    inner(thing).save_pretrained(tmp_path)
    assert not any("compile" in path.read_text() for path in tmp_path.glob("*.json"))


@pytest.mark.slow
def test_like_layers_share_their_sizes_and_the_arithmetic_on_them(monkeypatch):
    made, create = [], torch.fx.Graph.create_node

    def create_node(*args, **kwargs):
        made.append(node := create(*args, **kwargs))
        return node

    monkeypatch.setattr(torch.fx.Graph, "create_node", create_node)
    model = fxsplit.accelerate(decoder(num_hidden_layers=3))
    model.generate(torch.arange(1, 9)[None], max_new_tokens=2)
    products = [node for node in made if node.target is operator.mul and "val" in node.meta]
    assert 0 < sum(isinstance(node.meta["val"], torch.SymInt) for node in products) < 500
    [(_, step)] = model.forward.accelerator.traces.values()
    inputs = step.graph.captured.graph.graph.find_nodes(op="placeholder")
    pasts = [node.meta["val"] for node in inputs if CACHE in node.meta]
    assert len(pasts) == 6 and len({str(past.shape) for past in pasts}) == 1
