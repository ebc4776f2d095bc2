import json
import sys

import pytest
from pytest import approx

from llmprof.analyzers.expect.catalog import BUILT_IN, load_model
from llmprof.analyzers.expect.config import FAMILIES, model_from_config
from llmprof.analyzers.expect.model import Shard
from llmprof.errors import LlmprofError

LLAMA = BUILT_IN["llama-3-8b"]
LAYER_PARAMETERS, END_PARAMETERS = 6_979_321_856, 1_050_939_392


def shard(tp=1, dtype=None, **changes):
    return Shard(model_from_config(LLAMA | changes, "config.json", dtype), tp)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", FAMILIES)
def test_parameters_match_those_of_transformers(model_type):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    unset = {
        "deepseek_v2": {"num_experts_per_tok": 6},
        "glm4_moe": {"head_dim": 128},
        "ministral": {"head_dim": 128},
        "nemotron": {"num_key_value_heads": 8},
    }
    config = transformers.AutoConfig.for_model(model_type, **unset.get(model_type, {}))
    config.num_hidden_layers = min(config.num_hidden_layers, 6)
    with torch.device("meta"):
        real = transformers.AutoModelForCausalLM.from_config(config)
    ours = Shard(model_from_config(config.to_dict(), model_type), 1)
    tables = ("wpe", "embed_positions")  # learned positions are not counted
    count = sum(p.numel() for name, p in real.named_parameters() if not any(t in name for t in tables))
    assert ours.parameters == approx(count, rel=0.002)


def test_kv_heads_are_copied_beyond_one_a_rank():
    assert shard(8).kv_bytes_per_token_on_all_ranks == 128 * 1024
    assert shard(16).kv_bytes_per_token_on_all_ranks == 256 * 1024
    assert shard(16).kv_bytes(1) == shard(8).kv_bytes(1)


def test_an_uneven_split_is_sized_by_its_largest_rank():
    assert (shard(3).heads, shard(3).kv_heads) == (11, 3)
    assert shard(3).kv_bytes_per_token_on_all_ranks == 128 * 1024


def test_tied_embeddings_are_stored_once_and_still_read():
    tied = shard(tie_word_embeddings=True)
    assert shard().weights_bytes - tied.weights_bytes == 2 * 128256 * 4096
    assert tied.bytes_read(1) == shard().bytes_read(1)


@pytest.mark.parametrize(
    ("changes", "windowed_layers"),
    [
        ({"model_type": "mistral"}, 32),
        ({"model_type": "qwen2", "use_sliding_window": False, "max_window_layers": 20}, 0),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 20}, 12),
        ({"model_type": "gemma2"}, 16),
        ({"model_type": "gemma3_text", "sliding_window_pattern": 8, "head_dim": 128}, 28),
        ({"layer_types": ["sliding_attention"] * 3 + ["full_attention"] * 29}, 3),
    ],
)
def test_a_sliding_window_caps_the_cache_of_its_layers(changes, windowed_layers):
    kept = windowed_layers * 1000 + (32 - windowed_layers) * 5000
    assert shard(sliding_window=1000, **changes).kv_bytes(5000) == kept * 4096


def test_attention_counts_the_pairs_that_the_mask_allows():
    pair_flops = 32 * 32 * 4 * 128
    assert shard().attention_flops(4, 4) == (1 + 2 + 3 + 4) * pair_flops
    assert shard().attention_flops(1, 100) == 100 * pair_flops
    assert shard(sliding_window=2).attention_flops(4, 4) == (1 + 2 + 2 + 2) * pair_flops


def test_latent_attention_caches_one_whole_vector_on_every_rank():
    latent = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    assert shard(1, **latent).kv_bytes(1) == shard(8, **latent).kv_bytes(1) == 32 * 576 * 2


@pytest.mark.parametrize(
    ("settings", "bits", "multiply_bits"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4.125, 16),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8, 16),
        ({"quant_method": "fp8", "ignored_layers": ["lm_head"]}, 8, 8),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 4.5, 4),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 4.5, 16),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"0": {"weights": {"num_bits": 8}, "input_activations": {"num_bits": 8}}},
            },
            8,
            8,
        ),
    ],
)
@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_quantization_shrinks_the_layers_alone(settings, bits, multiply_bits, dtype):
    quantized = shard(dtype=dtype, quantization_config=settings)
    assert quantized.weights_bytes == LAYER_PARAMETERS * bits / 8 + END_PARAMETERS * 2
    assert quantized.model.precision.multiply_bits == multiply_bits
    assert quantized.kv_bytes(1) == 128 * 1024


def test_attention_that_quantization_skips_keeps_16_bits():
    whole = shard(quantization_config={"quant_method": "fp8"})
    skipped = shard(quantization_config={"quant_method": "fp8", "ignore": ["model.layers.*.self_attn"]})
    assert skipped.weights_bytes - whole.weights_bytes == whole.attention_parameters


def test_a_multimodal_config_gives_its_language_model():
    config = {"model_type": "llava", "quantization_config": {"quant_method": "fp8"}}
    model = model_from_config(config | {"text_config": LLAMA | {"model_type": "llama"}}, "x")
    assert Shard(model, 1).weights_bytes == shard(dtype="fp8").weights_bytes
    assert "Only the language model" in model.notes[0]


def test_a_text_config_that_leans_on_defaults_of_transformers_is_refused():
    sparse = {key: value for key, value in LLAMA.items() if key != "num_key_value_heads"}
    with pytest.raises(LlmprofError, match="num_key_value_heads is missing"):
        model_from_config({"text_config": sparse | {"model_type": "mistral"}}, "x")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "jamba"}, "no cost model for model_type 'jamba'"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": -1}, "positive whole number"),
        ({"intermediate_size": [1, 2]}, "positive whole number"),
        ({"vocab_size": float("nan")}, "positive whole number"),
        ({"num_local_experts": 8}, "num_experts_per_tok is missing"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "cannot size"),
        ({"quantization_config": {"quant_method": "awq", "bits": "four"}}, "cannot size"),
        ({"quantization_config": {"quant_method": "gptq", "bits": -4}}, "cannot size"),
        ({"quantization_config": "awq"}, "cannot size"),
    ],
)
def test_what_cannot_be_modelled_is_refused(changes, cause):
    with pytest.raises(LlmprofError, match=cause):
        shard(**changes)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_or_its_config_gives_the_model(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA), encoding)
    for path in (tmp_path, tmp_path / "config.json"):
        assert Shard(load_model(str(path)), 1).parameters == LAYER_PARAMETERS + END_PARAMETERS


@pytest.mark.parametrize("content", [b"", b"[]", b'{"hidden_size": 4', b"\xff\x00\x81"])
def test_a_broken_config_is_named(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(LlmprofError, match=r"not a model's config\.json"):
        load_model(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("meta-llama/Meta-Llama-3-8B-Instruct", "llama-3-8b"),
        ("meta-llama/Llama-3.3-70B-Instruct", "llama-3-70b"),
        ("meta-llama/Llama-2-7b-chat-hf", "llama-2-7b"),
        ("mistralai/Mixtral-8x7B-Instruct-v0.1", "mixtral-8x7b"),
    ],
)
def test_gated_official_names_need_no_download(monkeypatch, name, shape):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert Shard(load_model(name), 1).parameters == Shard(load_model(shape), 1).parameters
    with pytest.raises(LlmprofError, match="pip install huggingface_hub"):
        load_model(f"someone/{shape}")


@pytest.mark.parametrize(
    ("name", "billions"),
    [  # As their makers state them
        ("Qwen/Qwen2.5-0.5B-Instruct", 0.494),
        ("qwen2.5-1.5b", 1.54),
        ("qwen2.5-3b", 3.09),
        ("Qwen 2.5 7B", 7.61),
        ("qwen2.5-14b", 14.7),
        ("qwen2.5-32b", 32.5),
        ("qwen2.5-72b", 72.7),
        ("qwen3-0.6b", 0.6),
        ("qwen3-1.7b", 1.72),
        ("Qwen/Qwen3-4B-Instruct-2507", 4.0),
        ("qwen3-8b", 8.2),
        ("qwen3-14b", 14.8),
        ("qwen3-32b", 32.8),
        ("Qwen/Qwen3-30B-A3B", 30.5),
        ("qwen3-235b-a22b", 235),
        ("qwen3-next-80b-a3b", 80),
        ("qwen3.5-27b", 27),
        ("openai/gpt-oss-20b", 20.91),
        ("gpt-oss-120b", 116.83),
        ("deepseek-ai/DeepSeek-R1-0528", 671),
    ],
)
def test_built_in_shapes_have_their_published_size(name, billions):
    assert Shard(load_model(name), 1).parameters / 1e9 == approx(billions, rel=0.01)


def test_linear_layers_keep_a_state_in_place_of_a_cache():
    hybrid = Shard(load_model("qwen3.5-27b"), 1)
    token = 16 * 2 * 4 * 256 * 2  # in 16 of 64 layers
    state = 48 * (48 * 128 * 128 * 4 + 3 * (2 * 16 + 48) * 128 * 2)
    assert hybrid.kv_bytes(1000) == 1000 * token + state
    assert hybrid.kv_bytes_per_token_on_all_ranks == token
    assert Shard(hybrid.model, 2).kv_bytes(1000) == hybrid.kv_bytes(1000) / 2
    assert hybrid.attention_flops(1, 2000) - hybrid.attention_flops(1, 1000) == 1000 * 16 * 24 * 4 * 256
