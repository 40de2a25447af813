"""Embedding models and rerankers give the results of sentence-transformers."""

import json

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from jaxinfer import LLM, GenerationError, ModelError, RequestError, Tokenizer, load
from jaxinfer.hub import open_source
from jaxinfer.inputs.prompts import BUILT_IN_PROMPTS, read_prompts
from jaxinfer.models.encoders.head import POOLING_MODES
from tests.checkpoints import copy_checkpoint, edit_json, edit_tensors
from tests.encoders import CONTEXT, MINILM, MS_MARCO, TEXTS, cosines, write_embedder, write_transformer
from tests.marks import slow_unless


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)


def scores_in_order(ranking):
    return [document.score for document in sorted(ranking, key=lambda document: document.index)]


@pytest.mark.parametrize("route", ["native", "xla"])
@pytest.mark.parametrize(
    "family",
    ["xlm-roberta", "qwen3", *(pytest.param(name, marks=pytest.mark.slow) for name in ("bert", "roberta", "gpt_oss"))],
)
def test_every_pooling_mode_of_a_family(tmp_path, family, route):
    oracle = write_embedder(tmp_path, family, POOLING_MODES, include_prompt=False)
    llm = LLM(tmp_path, route=route)
    assert_close(llm.embed(TEXTS), oracle.encode(TEXTS))
    assert_close(llm.embed(TEXTS[:2], prompt="find: "), oracle.encode(TEXTS[:2], prompt="find: "))


def test_dense_layers_prompts_and_dimensions(embedder):
    folder, oracle = embedder
    llm = LLM(folder)
    assert (llm.task, llm.context_length, llm.embed([]).shape) == ("embed", CONTEXT, (0, 40))
    assert_close(llm.embed(TEXTS), oracle.encode(TEXTS))
    assert_close(llm.embed("fox", prompt_name="query"), oracle.encode_query(["fox"]))
    assert_close(llm.embed(TEXTS, dimensions=9), oracle.encode(TEXTS, truncate_dim=9, normalize_embeddings=True))
    np.testing.assert_array_equal(llm.embed([oracle.tokenizer("fox")["input_ids"]]), llm.embed("fox"))


def test_the_older_files_of_sentence_transformers(embedder, tmp_path):
    folder = copy_checkpoint(embedder[0], tmp_path)
    flags = {"word_embedding_dimension": 72, "pooling_mode_mean_tokens": False, "pooling_mode_cls_token": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(flags))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 16, "do_lower_case": True}))
    edit_json(folder / "config_sentence_transformers.json", default_prompt_name="passage")
    assert_close(LLM(folder).embed(TEXTS, truncate=True), SentenceTransformer(str(folder)).encode(TEXTS))


@pytest.mark.parametrize("quant", [None, "int8", pytest.param("int4", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_a_vector_has_the_same_bits_alone_and_in_any_batch(tmp_path, family, quant):
    write_embedder(tmp_path, family, POOLING_MODES, dense=True)
    llm = LLM(tmp_path, quant=quant)
    rng = np.random.default_rng(0)
    texts = [TEXTS[-1][:length] for length in (*rng.integers(0, 90, 30), 570)] + ["a"] * 200
    together = llm.embed(texts)
    np.testing.assert_array_equal(together[:32], [llm.embed(text)[0] for text in texts[:32]])
    order = rng.permutation(len(texts))
    np.testing.assert_array_equal(together[order], llm.embed([texts[index] for index in order]))


def test_a_long_text_is_refused_or_loses_its_end(embedder):
    folder, oracle = embedder
    llm = LLM(folder)
    fitting = "ab" * (CONTEXT // 2 - 1)
    with pytest.raises(RequestError, match=f"text 1: .* {CONTEXT + 1} tokens, and the model takes {CONTEXT}"):
        llm.embed([fitting, fitting + "c"])
    assert_close(llm.embed(fitting + "c" * 10**7, truncate=True), oracle.encode([fitting]))


def test_a_special_token_s_spelling_is_text(embedder):
    folder, oracle = embedder
    llm = LLM(folder)
    letters = oracle.tokenizer.convert_tokens_to_ids(["[CLS]", *"a[SEP]", "[SEP]"])
    np.testing.assert_array_equal(llm.embed("a[SEP]"), llm.embed([letters]))


@pytest.mark.parametrize("kind", ["XLMRobertaTokenizer", "BertTokenizer"])
def test_the_splitting_that_transformers_gives_a_class_wins_over_the_file_s(tmp_path, kind):
    import tokenizers
    import transformers

    if kind == "BertTokenizer":
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "A"]
        original = transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})
    else:
        tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "▁", "▁a", "▁A"]
        original = transformers.XLMRobertaTokenizer(vocab=[(token, -1.0) for token in tokens])
    original.save_pretrained(tmp_path)
    in_file = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    in_file.normalizer = None
    if kind != "BertTokenizer":
        in_file.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    in_file.save(str(tmp_path / "tokenizer.json"))
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)("A a ")["input_ids"]
    assert Tokenizer(open_source(tmp_path)).encode("A a ") == expected != in_file.encode("A a ").ids


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_a_reranker_s_scores_with_any_truncation(tmp_path, family):
    oracle = CrossEncoder(str(write_transformer(tmp_path, family, labels=1)), max_length=42)
    llm = LLM(tmp_path, max_model_len=42)
    documents = [TEXTS[-1][:length] for length in (1, 18, 19, 20, 30, 31, 200)]
    for query in ("fox", "jumps over " * 3, TEXTS[-1][5:35]):
        ranking = llm.rerank(query, documents, truncate=True)
        assert_close(scores_in_order(ranking), oracle.predict([(query, document) for document in documents]))
        assert [document.score for document in ranking] == sorted(scores_in_order(ranking), reverse=True)
        assert llm.rerank(query, documents, top_n=2, truncate=True) == ranking[:2]
    with pytest.raises(RequestError, match=r"document 6: .* the model takes 42"):
        llm.rerank("fox", documents)


def test_a_reranker_s_own_activation(reranker, tmp_path):
    import torch

    oracle = CrossEncoder(str(reranker[0]), activation_fn=torch.nn.Tanh())
    oracle.save(str(tmp_path), create_model_card=False)
    assert_close(LLM(tmp_path).rerank("a", ["fox"])[0].score, oracle.predict([("a", "fox")])[0])


def test_a_generative_model_embeds_on_request(tiny, oracle):
    import torch

    llm = LLM(tiny, task="embed")
    ids = torch.tensor([llm.tokenizer.encode("a fox")])
    assert_close(llm.embed("a fox"), oracle.model(ids).last_hidden_state[:, -1].detach())
    with pytest.raises(RequestError, match="the text has no tokens"):
        llm.embed("")


def test_the_wrong_kind_of_model_names_the_right_use(embedder, reranker, tiny):
    llm = LLM(embedder[0])
    for misuse in (
        lambda: llm.generate("a"),
        lambda: llm.chat([{"role": "user", "content": "a"}]),
        lambda: llm.rerank("a", ["b"]),
        lambda: llm.model,
        lambda: llm.drafter,
        lambda: load(embedder[0]),
        lambda: LLM(embedder[0], task="rerank"),
    ):
        with pytest.raises(ModelError, match=r"is an embedding model, and cannot \w+; use it with LLM.embed"):
            misuse()
    with pytest.raises(ModelError, match=r"is a reranker, and cannot embed; use it with LLM.rerank"):
        LLM(reranker[0]).embed("a")
    with pytest.raises(ModelError, match="is a generative model, and cannot embed"):
        LLM(tiny, draft="none").embed("a")
    with pytest.raises(ModelError, match="kv_dtype does not apply to an embedding model"):
        LLM(embedder[0], kv_dtype="int8")


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ([None], {}, "expected a text or a list of token ids"),
        ([[0, 999, 2]], {}, "outside the vocabulary"),
        ([[5, 6, 7]], {}, r"start with \[0\] and end with \[2\]"),
        ("\ud800", {}, "not valid Unicode"),
        ("a", {"dimensions": 41}, "dimensions must be a whole number from 1 to 40"),
        ("a", {"prompt_name": "title"}, "no prompt named 'title'; it has .*'query'"),
    ],
)
def test_bad_input_is_named(embedder, texts, options, message):
    with pytest.raises(RequestError, match=message):
        LLM(embedder[0]).embed(texts, **options)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"position_embedding_type": "alibi"}, "position_embedding_type = 'alibi' is not supported"),
        ("config.json", {"num_hidden_layers": 1}, "has the tensor encoder.layer.1"),
        ("config.json", {"intermediate_size": 99}, r"has shape \[100, 72\]"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode 'median'"),
        ("2_Dense/config.json", {"activation_function": "os.system"}, "the activation 'os.system'"),
        ("2_Dense/config.json", {"use_residual": True}, "has a residual"),
        ("sentence_bert_config.json", {"query_length": 8}, "query_length"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length"),
    ],
)
def test_what_would_change_the_result_is_refused(embedder, tmp_path, file, changes, message):
    folder = copy_checkpoint(embedder[0], tmp_path)
    edit_json(folder / file, **changes)
    with pytest.raises(ModelError, match=message):
        LLM(folder)


def test_a_classifier_is_no_reranker(tmp_path):
    with pytest.raises(ModelError, match="a classifier with 3 labels"):
        LLM(write_transformer(tmp_path, "bert", labels=3))


def test_a_result_that_is_not_finite_is_an_error(embedder, tmp_path):
    folder = copy_checkpoint(embedder[0], tmp_path)
    token = embedder[1].tokenizer.convert_tokens_to_ids("z")
    edit_tensors(folder, lambda tensors: tensors["embeddings.word_embeddings.weight"][token].fill(np.nan))
    with pytest.raises(GenerationError, match="input 1 is not finite"):
        LLM(folder).embed(["a", "z", "b"])


REAL_TEXTS = [str(row.content) for row in read_prompts(BUILT_IN_PROMPTS)]
REAL_TEXTS += [
    "Ärger über den Straßenverkehr",
    "東京は日本の首都です。",
    "Привет, мир! 😀",
    " two  spaces\n\tand a tab ",
    "",
]
REAL_EMBEDDERS = [
    MINILM,
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "FacebookAI/xlm-roberta-base",
]


@pytest.mark.parametrize("name", [pytest.param(name, marks=slow_unless(name == MINILM)) for name in REAL_EMBEDDERS])
def test_real_embeddings(name):
    expected = SentenceTransformer(name, device="cpu").encode(REAL_TEXTS)
    for quant, least in ((None, 0.9999), ("int8", 0.999)):
        worst = cosines(LLM(name, quant=quant).embed(REAL_TEXTS, truncate=True), expected).min()
        print(name, quant, worst)
        assert worst >= least


@pytest.mark.slow
def test_a_real_reranker():
    query = "How do I sort a list in Python?"
    expected = CrossEncoder(MS_MARCO, device="cpu").predict([(query, text) for text in REAL_TEXTS if text])
    for quant, tolerance in ((None, 1e-4), ("int8", 0.2)):
        scores = scores_in_order(LLM(MS_MARCO, quant=quant).rerank(query, filter(None, REAL_TEXTS), truncate=True))
        print(quant, np.abs(scores - expected).max())
        np.testing.assert_allclose(scores, expected, atol=tolerance)
