"""Indexes a file's paragraphs with LlamaIndex, and answers a question from the two that a reranker finds best.

    jaxinfer serve CHAT sentence-transformers/all-MiniLM-L6-v2 cross-encoder/ms-marco-MiniLM-L6-v2 --name local
    python rag_llamaindex.py http://127.0.0.1:8000/v1 FILE QUESTION

It needs the packages llama-index-llms-openai-like, llama-index-embeddings-openai-like and
llama-index-postprocessor-jinaai-rerank.
"""

import sys
from pathlib import Path

from llama_index.core import Document, VectorStoreIndex
from llama_index.core.node_parser import SentenceSplitter
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.llms.openai_like import OpenAILike
from llama_index.postprocessor.jinaai_rerank import JinaRerank

KEY = "unused"


def answer(url: str, file: str, question: str) -> str:
    embedder = OpenAILikeEmbedding(
        "sentence-transformers/all-MiniLM-L6-v2",
        api_base=url,
        api_key=KEY,
        additional_kwargs={"extra_body": {"truncate": True}},
    )
    splitter = SentenceSplitter(chunk_size=200, chunk_overlap=20)  # the default is four times the model's length
    documents = [Document(text=text) for text in Path(file).read_text(encoding="utf-8").split("\n\n")]
    index = VectorStoreIndex.from_documents(documents, embed_model=embedder, transformations=[splitter])

    reranker = JinaRerank(model="cross-encoder/ms-marco-MiniLM-L6-v2", base_url=url, api_key=KEY, top_n=2)
    chat = OpenAILike(model="local", api_base=url, api_key=KEY, is_chat_model=True, temperature=0, max_tokens=64)
    return str(index.as_query_engine(chat, similarity_top_k=10, node_postprocessors=[reranker]).query(question))


if __name__ == "__main__":
    print(answer(*sys.argv[1:]))
