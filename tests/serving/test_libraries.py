"""The objects that people deploy: warmed up, saved, and loaded into another instance."""

import pytest
import torch

import fxsplit_backend as fxsplit
from tests.serving import checkpoints
from tests.serving.checkpoints import BATCHES, TEXTS
from tests.spies import served


@pytest.fixture
def deployed(saved, work):
    """Gives the number of graphs that serve all `batches`, after a warm-up on `typical`."""

    def deploy(make, call, typical=TEXTS, batches=BATCHES):
        expected = [call(make(), batch) for batch in batches]
        file = saved(make(), lambda thing: call(thing, typical), on_miss="raise")
        loaded = fxsplit.load(make(), file)
        with work() as done, fxsplit.record() as report:
            results = [call(loaded, batch) for batch in batches]
        torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)
        assert not done
        return len(report.to_dict()["graphs"])

    return deploy


def test_one_graph_serves_encode(deployed, tmp_path):
    from sentence_transformers import SentenceTransformer

    folder = checkpoints.embedder(tmp_path)
    assert deployed(lambda: SentenceTransformer(folder), SentenceTransformer.encode) == 1


def test_one_graph_serves_predict(deployed, tmp_path):
    from sentence_transformers import CrossEncoder

    def predict(model, texts):
        return model.predict([("what", text) for text in texts])

    folder = checkpoints.bert(tmp_path, "BertForSequenceClassification", num_labels=1)
    assert deployed(lambda: CrossEncoder(folder), predict) == 1


@pytest.mark.slow
def test_one_graph_serves_a_transformers_pipeline(deployed, tmp_path):
    from transformers import pipeline

    def scores(classifier, texts):
        return [found["score"] for found in classifier(texts, batch_size=1 + len(texts) % 4)]

    folder = checkpoints.bert(tmp_path, "BertForSequenceClassification")
    assert deployed(lambda: pipeline("text-classification", folder), scores) == 1


def test_generate_is_compiled_with_its_encoder(deployed):
    from transformers import T5Config, T5ForConditionalGeneration

    def make():
        torch.manual_seed(0)
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 2, "num_layers": 1}
        config = T5Config(vocab_size=64, decoder_start_token_id=0, eos_token_id=None, **sizes)
        return T5ForConditionalGeneration(config).eval()

    def generate(model, texts):
        inputs = checkpoints.tokenizer()(texts, padding=True, return_tensors="pt")
        wanted = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(
            inputs.input_ids, attention_mask=inputs.attention_mask, **wanted
        ).logits

    assert deployed(make, generate, batches=BATCHES[-2:]) >= 3


@pytest.mark.slow
def test_one_graph_serves_a_diffusers_pipeline(deployed):
    from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

    def make():
        torch.manual_seed(0)
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        unet = UNet2DModel(8, block_out_channels=[32], layers_per_block=1, **blocks)
        return DDIMPipeline(unet.eval(), DDIMScheduler())

    def draw(pipe, count):
        seeded = torch.Generator().manual_seed(0)
        return pipe(count, seeded, num_inference_steps=2, output_type="np").images

    assert deployed(make, draw, typical=2, batches=[2, 5]) == 1


@pytest.mark.usefixtures("waiting")
def test_lora_weights_are_swapped_in_place_with_no_new_trace(saved, work, tmp_path):
    import peft
    from transformers import AutoModel

    def make(seed):
        base = AutoModel.from_pretrained(folder)
        torch.manual_seed(seed)
        config = peft.LoraConfig(target_modules=["query", "value"], init_lora_weights=False)
        return peft.get_peft_model(base, config).eval()

    def call(model):
        return model(**checkpoints.tokenizer()(TEXTS, padding=True, return_tensors="pt"))[0]

    folder = checkpoints.bert(tmp_path)
    model = fxsplit.load(make(0), saved(make(0), call, on_miss="raise"))
    with fxsplit.record() as report:
        for seed in range(4):
            peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(make(seed)))
            torch.testing.assert_close(call(model), call(make(seed)), rtol=1e-4, atol=1e-4)
    assert served(report) == (4, 0)
    with work() as done:
        peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(make(9)))
        call(model)
    assert not done
    flag = "_adapters_disabled is True"
    with model.disable_adapter(), pytest.raises(fxsplit.FxsplitError, match=flag):
        call(model)
