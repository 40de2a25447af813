"""GGUF files: from llama.cpp's converter, and rewritten by the gguf package, whose dequantization is the oracle."""

import json
import struct
import unicodedata
from pathlib import Path
from types import SimpleNamespace

import gguf
import huggingface_hub
import jax
import numpy as np
import pytest
from click.testing import CliRunner
from gguf import GGMLQuantizationType as Type
from transformers import AutoModelForCausalLM

import jaxinfer
from jaxinfer import LLM, ModelError, SamplingParams
from jaxinfer.cli.main import main
from jaxinfer.engine import draft_policy
from jaxinfer.gguf_files.header import Header
from jaxinfer.gguf_files.windows import with_window
from jaxinfer.hub import open_source
from jaxinfer.loading.checkpoint_info import CheckpointInfo
from jaxinfer.loading.draft import find_sibling
from jaxinfer.loading.foreign.ggml import FORMATS_BY_TYPE, read_blocks
from jaxinfer.models.fingerprint import fingerprint
from jaxinfer.text.tokenizer import require_tokenizer
from tests.checkpoints import edit_json, torch_logits
from tests.drafting import free_costs
from tests.generating import answers
from tests.loading import llama_cpp
from tests.loading.llama_cpp import KEPT, TOKENS
from tests.quantized import relative_error, values_of

LLAMA = KEPT / "llama.gguf"
needs_llama_cpp = pytest.mark.skipif(not llama_cpp.SOURCE, reason="JAXINFER_TEST_LLAMA_CPP is not set")


def contents(path):
    reader = gguf.GGUFReader(path)
    metadata = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    return metadata, {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}


def write(path, metadata, tensors, **options):
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value not in (None, []):
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def edited(path, changes=None, drop=(), **options):
    metadata, tensors = contents(LLAMA)
    return write(path, metadata | (changes or {}), {k: v for k, v in tensors.items() if k not in drop}, **options)


def random_blocks(kind, outputs, inputs, seed=0):
    """Any bytes, but for the float16 scales, which give weights of about the usual size."""
    rng = np.random.default_rng(seed)
    if kind == Type.F16:
        return rng.normal(0, 0.05, (outputs, inputs)).astype(np.float16)
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (outputs * inputs // values, size), np.uint8)
    if kind == Type.MXFP4:
        blocks[:, 0] = blocks[:, 0] % 3 + 120
        return blocks.reshape(outputs, -1)
    if kind == Type.NVFP4:
        blocks[:, :4] %= 16
        return blocks.reshape(outputs, -1)
    if kind == Type.IQ1_M:  # the highest bits of its scale
        blocks[:, -1] &= 0x9F
        return blocks.reshape(outputs, -1)
    at_the_end = {"Q6_K": [208], "Q3_K": [108], "Q2_K": [80, 82], "TQ1_0": [52], "TQ2_0": [64]}
    halves = at_the_end.get(kind.name, [0, 2] if kind.name[2:] in ("_1", "_K") else [0])
    small = {"Q8_0": 1e-3, "Q6_K": 5e-5, "Q4_K": 3e-4, "Q5_K": 1e-4, "IQ4_XS": 5e-5, "IQ2_XS": 1e-3}
    size = small.get(kind.name, 5e-3)
    for index in halves:
        blocks[:, index : index + 2] = rng.uniform(-size, size, (len(blocks), 1)).astype(np.float16).view(np.uint8)
    return blocks.reshape(outputs, -1)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A file with many types, and the same with each tensor dequantized."""
    folder = tmp_path_factory.mktemp("mixed")
    metadata, _ = contents(LLAMA)
    keys = ["embedding_length", "feed_forward_length", "attention.key_length", "rope.dimension_count"]
    metadata |= {f"llama.{key}": size for key, size in zip(keys, [256, 512, 64, 64], strict=True)}
    shapes = {"attn_q": (256, 256), "attn_k": (128, 256), "attn_v": (128, 256), "attn_output": (256, 256)}
    shapes |= {"ffn_gate": (512, 256), "ffn_up": (512, 256), "ffn_down": (256, 512)}
    shapes = {"token_embd": (258, 256)} | {f"blk.{index}.{name}": shapes[name] for index in range(2) for name in shapes}
    types = "Q6_K Q4_K Q4_K Q6_K Q5_K Q4_0 Q4_0 IQ4_XS Q8_0 Q5_0 F16 Q3_K Q4_1 MXFP4 IQ2_XS".split()  # noqa: SIM905
    tensors = {
        f"{name}.weight": (random_blocks(Type[kind], *shape, seed), Type[kind])
        for seed, ((name, shape), kind) in enumerate(zip(shapes.items(), types, strict=True))
    }
    norms = ["output_norm", *(f"blk.{index}.{name}_norm" for index in range(2) for name in ("attn", "ffn"))]
    tensors |= {f"{name}.weight": (np.ones(256, np.float32), Type.F32) for name in norms}
    floats = {name: (gguf.dequantize(*pair), Type.F32) for name, pair in tensors.items()}
    return write(folder / "mixed.gguf", metadata, tensors), write(folder / "floats.gguf", metadata, floats)


@pytest.mark.parametrize("path", sorted(KEPT.glob("*.gguf")), ids=lambda path: path.stem)
def test_the_converter_s_files_give_transformers_logits(path, caplog):
    expected = json.loads(path.with_suffix(".json").read_text())
    np.testing.assert_allclose(jaxinfer.logits(jaxinfer.load(path), TOKENS)[0, -1], expected, atol=2e-4)
    assert not caplog.text


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("family", llama_cpp.OVERRIDES)
def test_every_family_through_the_converter(tmp_path, family, caplog):
    expected = llama_cpp.write_converted(tmp_path / "model.gguf", family)
    caplog.clear()
    np.testing.assert_allclose(jaxinfer.logits(jaxinfer.load(tmp_path / "model.gguf"), TOKENS)[0], expected, atol=2e-4)
    assert not caplog.text


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("family", ["nemotron_h", "granitemoehybrid", "qwen3_next", "deepseek_v3", "lfm2", "gpt2"])
def test_a_converted_model_is_saved_as_it_was(tmp_path, family):
    """Logits alone would not show it if the rows of queries and of keys were left in another order alike."""
    expected = llama_cpp.write_converted(path := tmp_path / "model.gguf", family)
    jaxinfer.save(jaxinfer.load(path), tmp_path / "saved")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", attn_implementation="eager")
    np.testing.assert_allclose(torch_logits(saved, TOKENS)[0], expected, atol=2e-4)
    original = llama_cpp.random_model(family).state_dict()
    for name, weight in saved.state_dict().items():
        np.testing.assert_allclose(weight, original[name], atol=1e-5, err_msg=name)


@needs_llama_cpp
@pytest.mark.slow
def test_a_deepseek_file_from_before_llama_cpp_split_its_latent_matrix(tmp_path):
    expected = llama_cpp.write_converted(path := tmp_path / "model.gguf", "deepseek_v2")
    metadata, tensors = contents(path)
    header = Header.read(path)
    for layer in range(2):
        names = [f"blk.{layer}.attn_{half}_b.weight" for half in "kv"]
        keys, values = (header.tensors[name].floats().reshape(header.tensors[name].shape) for name in names)
        tensors = {name: tensor for name, tensor in tensors.items() if name not in names}
        joined = np.concatenate([keys.swapaxes(1, 2), values], axis=1).reshape(-1, values.shape[2])
        tensors[f"blk.{layer}.attn_kv_b.weight"] = joined, Type.F32
    for part in ("key", "value"):
        metadata[f"deepseek2.attention.{part}_length"] = metadata.pop(f"deepseek2.attention.{part}_length_mla")
    model = jaxinfer.load(write(tmp_path / "older.gguf", metadata, tensors))
    np.testing.assert_allclose(jaxinfer.logits(model, TOKENS)[0], expected, atol=2e-4)


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "HuggingFaceTB/SmolLM3-3B",
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        "allenai/OLMo-2-0425-1B-Instruct",
    ],
)
def test_a_real_model_through_the_converter(tmp_path, name):
    def run(model):
        llm = LLM(model, draft="none", dtype="bfloat16", cache_tokens=1024)
        ids = llm.tokenizer.encode_chat([{"role": "user", "content": "Is 1234 > 99?\n\n  Ünïcode's 漢字 <|im_end|>"}])
        return ids, llm.tokenizer.encode(Path(__file__).read_text()), np.asarray(jaxinfer.logits(llm.model, [ids]))

    *ids, expected = run(name)
    path = llama_cpp.convert(open_source(name).folder, tmp_path / "model.gguf")
    *own_ids, logits = run(path)
    path.unlink()
    print(f"largest difference: {np.abs(logits - expected).max():.1e}")
    assert own_ids == ids
    # bfloat16 magnifies the last bit of a setting that is kept as float32.
    assert relative_error(logits, expected) < 1e-2


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35", "gemma-4", "gpt-2", "refact", "deepseek-llm"]
)
def test_llama_cpp_s_own_tokenizer_cases(tmp_path, name):
    path = f"{llama_cpp.SOURCE}/models/ggml-vocab-{name}.gguf"
    metadata, tensors = contents(LLAMA)
    vocabulary = {key: value for key, value in contents(path)[0].items() if key.startswith("tokenizer.")}
    metadata = {key: value for key, value in metadata.items() if not key.startswith("tokenizer.")} | vocabulary
    tokenizer = require_tokenizer(open_source(write(tmp_path / "model.gguf", metadata, tensors)))
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    for text, ids in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=False):
        if name.startswith("qwen") and not unicodedata.is_normalized("NFC", text):
            continue  # Qwen's own tokenizer composes accents, and llama.cpp's does not
        assert tokenizer.encode(text, add_special_tokens=False) == list(map(int, ids.split()))
        assert tokenizer.decode(list(map(int, ids.split()))) == text


@pytest.mark.parametrize("name", FORMATS_BY_TYPE)
def test_each_type_keeps_its_values(name):
    inputs = 3 * gguf.GGML_QUANT_SIZES[Type[name]][0]
    stored = random_blocks(Type[name], 19, inputs)
    weight = read_blocks(stored, name, inputs)
    expected = gguf.dequantize(stored, Type[name])
    np.testing.assert_array_equal(values_of(weight).astype(np.float32), expected)
    np.testing.assert_array_equal(weight.dequantize(), expected)


@pytest.mark.parametrize(("route", "error"), [("xla", 1e-5), ("native", 0.05)])
def test_a_file_that_mixes_types(mixed, route, error):
    ours, floats = (jaxinfer.logits(jaxinfer.load(path, route=route), TOKENS) for path in mixed)
    assert relative_error(ours, floats) < error


def test_nvfp4_takes_its_tensor_s_second_scale(mixed, tmp_path):
    metadata, tensors = contents(mixed[1])
    blocks = random_blocks(Type.NVFP4, 512, 256)
    scales = {f"blk.0.ffn_up.{name}": (np.float32([0.3]), Type.F32) for name in ("scale", "input_scale")}
    quantized = tensors | scales | {"blk.0.ffn_up.weight": (blocks, Type.NVFP4)}
    floats = tensors | {"blk.0.ffn_up.weight": (gguf.dequantize(blocks, Type.NVFP4) * 0.3, Type.F32)}
    ours, expected = (
        jaxinfer.logits(jaxinfer.load(write(tmp_path / f"{index}.gguf", metadata, stored), route="xla"), TOKENS)
        for index, stored in enumerate([quantized, floats])
    )
    assert relative_error(ours, expected) < 1e-5


def test_five_and_six_bits_keep_the_fingerprint_that_names_their_snapshots(mixed, tmp_path):
    metadata, tensors = contents(mixed[1])
    for part, kind in zip(("gate", "up", "down"), (Type.Q5_0, Type.Q5_K, Type.Q6_K), strict=True):
        name = f"blk.0.ffn_{part}.weight"
        tensors[name] = random_blocks(kind, *tensors[name][0].shape), kind
    exact = {
        name: (np.ones_like(data), kind) if kind == Type.F32 else (data, kind) for name, (data, kind) in tensors.items()
    }
    model = jaxinfer.load(write(tmp_path / "model.gguf", metadata, exact), route="xla")
    assert fingerprint(model) == "2edbe015be0cc3b3a1bdc4492b9df2e7"


def test_drafting_batching_and_the_cache_change_no_token(mixed, monkeypatch):
    monkeypatch.setattr(draft_policy, "measured_costs", free_costs)
    prompts = [f"A start that fills some pages of the cache, and {n}" for n in range(3)]
    params = [SamplingParams(max_tokens=24, temperature=n / 2, seed=n) for n in range(3)]
    plain = LLM(mixed[0], draft="none", max_batch=1, prefix_cache=False).generate(prompts, params)
    drafted = LLM(mixed[0], draft=mixed[0], max_batch=2).generate(prompts, params)
    assert answers(drafted) == answers(plain)
    assert "model" in drafted[0].token_sources


@pytest.mark.parametrize("quant", [None, "int8"])
def test_the_memory_is_known_before_loading(mixed, quant, in_this_process):
    info = CheckpointInfo.read(open_source(mixed[0]))
    model = jaxinfer.load(mixed[0], quant, None, route="xla")
    assert info.weight_bytes(info.choose_format(quant), model.dtype) == sum(
        leaf.nbytes for leaf in jax.tree.leaves(model)
    )
    assert "supported      yes, as llama" in CliRunner().invoke(main, ["info", "-m", str(mixed[0])]).stdout


def test_parts_and_a_blob_are_the_same_model(tmp_path):
    edited(tmp_path / "model.gguf", split_max_tensors=9)
    (tmp_path / "sha256-0a1b").write_bytes(LLAMA.read_bytes())
    paths = [LLAMA, tmp_path / "sha256-0a1b", *sorted(tmp_path.glob("model-*"))]
    assert len(paths) == 5 and len({fingerprint(jaxinfer.load(path)) for path in paths}) == 1
    paths[3].unlink()
    with pytest.raises(ModelError, match=r"00002-of-00003\.gguf is not beside it"):
        jaxinfer.load(paths[2])


def as_ollama_s_gpt_oss(metadata, tensors):
    metadata = {key.replace("gpt-oss", "gptoss"): value for key, value in metadata.items()}
    changes = {"general.architecture": "gptoss", "gptoss.rope.scaling.type": None, "tokenizer.ggml.pre": "default"}
    for old, new in {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention_norm": "ffn_norm"}.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return metadata | changes, tensors


def as_ollama_s_qwen(metadata, tensors):
    key = "qwen35moe.attention.head_count_kv"
    other = (np.ones(4, np.float32), Type.F32)
    tensors = {name.replace("ssm_dt.bias", "ssm_dt"): tensor for name, tensor in tensors.items()}
    return metadata | {key: [0, metadata[key], 0]}, tensors | {"mtp.norm.weight": other, "v.blk.0.ln1.weight": other}


@pytest.mark.parametrize(
    ("name", "restate"), [("gpt_oss", as_ollama_s_gpt_oss), ("qwen3_5_moe_text", as_ollama_s_qwen)]
)
def test_ollama_s_names_give_the_same_model(tmp_path, name, restate):
    blob = write(tmp_path / "blob", *restate(*contents(KEPT / f"{name}.gguf")))
    assert fingerprint(jaxinfer.load(blob)) == fingerprint(jaxinfer.load(KEPT / f"{name}.gguf"))


def test_ollama_s_gemma_3_gets_the_published_settings(tmp_path):
    metadata, tensors = contents(LLAMA)
    metadata = {key.replace("llama.", "gemma3."): value for key, value in metadata.items() if "rope" not in key}
    metadata |= {"general.architecture": "gemma3", "gemma3.attention.layer_norm_rms_epsilon": None}
    metadata |= {"gemma3.context_length": 131_072, "gemma3.final_logit_softcapping": 30.0}
    metadata["tokenizer.ggml.tokens"][-1:] = ["<end_of_turn>", "<image_soft_token>"]
    metadata["tokenizer.ggml.token_type"][-1:] = [1, 1]
    del tensors["rope_freqs.weight"]
    source = open_source(write(tmp_path / "blob", metadata, tensors))
    config = source.read_json("config.json")
    tokenizer = require_tokenizer(source)
    assert config["rope_parameters"]["full_attention"] == {"rope_type": "linear", "rope_theta": 1e6, "factor": 8}
    assert (config["rms_norm_eps"], config.get("final_logit_softcapping")) == (1e-6, None)
    assert (tokenizer.size, tokenizer.encode("<end_of_turn>", add_special_tokens=False)) == (260, [259])
    assert 259 in source.read_json("generation_config.json")["eos_token_id"]


def test_an_early_file_s_rope_scaling_is_linear(tmp_path):
    path = edited(tmp_path / "model.gguf", {"llama.rope.scale_linear": 4.0}, drop=["rope_freqs.weight"])
    rope = open_source(path).read_json("config.json")["rope_parameters"]
    assert (rope["rope_type"], rope["factor"]) == ("linear", 4)


def test_quantize_takes_an_unquantized_file_and_keeps_no_path(tmp_path):
    made = jaxinfer.quantize(LLAMA, tmp_path / "out", quant="int8")
    assert made["source"] == "llama.gguf"
    assert fingerprint(LLM(tmp_path / "out", draft="none").model) == fingerprint(jaxinfer.load(LLAMA, "int8", None))


def test_a_sentencepiece_vocabulary(tmp_path):
    import sentencepiece

    options = {"vocab_size": 330, "model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        input=__file__,
        model_prefix=str(tmp_path / "own"),
        remove_extra_whitespaces=False,
        character_coverage=0.98,
        minloglevel=2,
        **options,
    )
    oracle = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "own.model"))
    kinds = [
        2 if oracle.is_unknown(n) else 3 if oracle.is_control(n) else 6 if oracle.is_byte(n) else 1 for n in range(330)
    ]
    stated = {"model": "llama", "tokens": oracle.id_to_piece([*range(330)]), "scores": oracle.get_score([*range(330)])}
    stated |= {"token_type": kinds, "bos_token_id": 1, "eos_token_id": 2, "add_bos_token": True}
    path = edited(tmp_path / "model.gguf", {f"tokenizer.ggml.{key}": value for key, value in stated.items()})
    tokenizer = require_tokenizer(open_source(path))
    text = "the  metadata of\n a tensor: 漢"
    assert tokenizer.encode(text) == oracle.encode(text, add_bos=True)
    assert (tokenizer.decode(tokenizer.encode(text)), tokenizer.end_tokens) == (text, (2,))


def test_the_sibling_is_found_from_the_metadata(tmp_path):
    stated = {"general.name": "Run 7", "general.size_label": "1.7B", "tokenizer.ggml.pre": "smollm"}
    assert find_sibling(open_source(edited(tmp_path / "blob", stated))) == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert find_sibling(open_source(LLAMA)) is None


def test_a_repository_s_file_is_chosen_by_its_quantization(tmp_path, monkeypatch):
    edited(tmp_path / "m-Q4_K_M.gguf", split_max_tensors=12)
    files = [
        "m-Q4_K.gguf",
        "mmproj-Q4_K_M.gguf",
        "m-Q8_0.gguf",
        "n-Q8_0.gguf",
        *(path.name for path in tmp_path.iterdir()),
    ]
    listing = SimpleNamespace(sha="1", siblings=[SimpleNamespace(rfilename=file) for file in files])
    fetched = []
    monkeypatch.setattr(huggingface_hub, "model_info", lambda name, revision, timeout: listing)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda name, file, revision: fetched.append(file) or tmp_path / file
    )
    assert fingerprint(jaxinfer.load("hf.co/some/model:q4_k_m")) == fingerprint(jaxinfer.load(LLAMA))
    assert fetched == ["m-Q4_K_M-00001-of-00002.gguf", "m-Q4_K_M-00002-of-00002.gguf"]
    assert open_source("some/model:m-Q4_K_M-00001-of-00002.gguf").location.name == fetched[0]
    for name, message in {":Q8_0": "has 2 GGUF files", ":Q2_K": "has 0 .* m-Q4_K.gguf", "": "choose one as in"}.items():
        with pytest.raises(ModelError, match=message):
            jaxinfer.load(f"some/model{name}")


def with_huge_list(path):
    data = bytearray(LLAMA.read_bytes())
    struct.pack_into("<Q", data, data.index(b"tokenizer.ggml.tokens") + len("tokenizer.ggml.tokens") + 8, 2**40)
    path.write_bytes(data)


def with_integers(path):
    metadata, tensors = contents(LLAMA)
    write(path, metadata, tensors | {"blk.0.attn_output.weight": (np.ones((32, 32), np.int8), Type.I8)})


REFUSED = {
    "is I8, which": with_integers,
    "cut off": lambda path: path.write_bytes(LLAMA.read_bytes()[:-100]),
    "does not fit its 500 bytes": lambda path: path.write_bytes(LLAMA.read_bytes()[:500]),
    "damaged": lambda path: path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 2**60, 2**60) + bytes(99)),
    "a list claims": with_huge_list,
    "does not start as GGUF": lambda path: path.write_text("<html>"),
    "projector": lambda path: edited(path, {"general.architecture": "clip"}),
    "an adapter": lambda path: edited(path, {"general.type": "adapter"}),
    "architecture 'mamba'": lambda path: edited(path, {"general.architecture": "mamba"}),
    "pre-tokenizer 'novel'": lambda path: edited(path, {"tokenizer.ggml.pre": "novel"}),
    "claims 2000000000 layers": lambda path: edited(path, {"llama.block_count": 2 * 10**9}),
    "metadata of .* is damaged": lambda path: edited(path, {"llama.block_count": "two"}),
    "lacks the tensor blk.1.ffn_up": lambda path: edited(path, drop=["blk.1.ffn_up.weight"]),
    "has the tensor 'blk.1": lambda path: edited(path, {"llama.block_count": 1}),
    r"implies \[128, 32\]": lambda path: edited(path, {"llama.feed_forward_length": 64}),
    "no file": lambda path: None,
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_file_gets_one_line(tmp_path, message):
    REFUSED[message](tmp_path / "model.gguf")
    with pytest.raises(ModelError, match=message) as caught:
        jaxinfer.load(tmp_path / "model.gguf")
    assert "\n" not in str(caught.value)


def windows_of(path):
    return [block.mixer.window for block in CheckpointInfo.open(path).config.blocks]


def test_a_mistral_has_the_window_of_its_original(tmp_path):
    path = edited(tmp_path / "model.gguf")
    unlimited = jaxinfer.load(path)
    original = tmp_path / "original"
    jaxinfer.save(unlimited, original)
    edit_json(original / "config.json", model_type="mistral", architectures=["MistralForCausalLM"], sliding_window=8)
    expected = torch_logits(AutoModelForCausalLM.from_pretrained(original, dtype="float32"), TOKENS)
    assert np.abs(jaxinfer.logits(unlimited, TOKENS) - expected).max() > 0.5

    stated = edited(tmp_path / "stated.gguf", {"llama.attention.sliding_window": 8})
    for file in (stated, path.rename(original / "model.gguf")):
        np.testing.assert_allclose(jaxinfer.logits(jaxinfer.load(file, dtype="float32"), TOKENS), expected, atol=2e-3)
    edit_json(original / "config.json", hidden_size=1)
    assert set(windows_of(original / "model.gguf")) == {None}


@pytest.mark.parametrize(("theta", "window"), [(1e4, 4096), (1e6, None)])
def test_the_first_mistral_7b_is_known_by_its_shapes(tmp_path, theta, window):
    sizes = {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
    config = sizes | {"model_type": "llama", "num_key_value_heads": 8, "rope_parameters": {"rope_theta": theta}}
    header = SimpleNamespace(path=tmp_path / "model.gguf", get=lambda key: None)
    assert with_window(config, header).get("sliding_window") == window
