"""Indexes a file's paragraphs with LangChain, and answers a question from them.

    jaxinfer serve CHAT sentence-transformers/all-MiniLM-L6-v2 --name local
    python rag_langchain.py http://127.0.0.1:8000/v1 FILE QUESTION

It needs the packages langchain-openai and numpy.
"""

import sys
from pathlib import Path

from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from pydantic import SecretStr

KEY = SecretStr("unused")


def answer(url: str, file: str, question: str) -> str:
    embeddings = OpenAIEmbeddings(
        model="sentence-transformers/all-MiniLM-L6-v2",
        base_url=url,
        api_key=KEY,
        check_embedding_ctx_length=False,  # or LangChain sends the ids of OpenAI's tokenizer
        model_kwargs={"extra_body": {"truncate": True}},
    )
    store = InMemoryVectorStore.from_texts(Path(file).read_text(encoding="utf-8").split("\n\n"), embeddings)
    context = "\n\n".join(document.page_content for document in store.similarity_search(question, k=2))
    chat = ChatOpenAI(model="local", base_url=url, api_key=KEY, temperature=0, max_completion_tokens=64)
    return chat.invoke(f"{context}\n\nAnswer from the text above: {question}").text


if __name__ == "__main__":
    print(answer(*sys.argv[1:]))
