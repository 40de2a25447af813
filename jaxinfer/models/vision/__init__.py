"""Vision towers, which turn a picture into rows that stand in for the embeddings of its tokens."""
