"""From a hub name or a folder to a model and its tokenizer. It never unpickles, and never runs a model's code."""
