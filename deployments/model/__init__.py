"""What the stages know about the model: its files, its tokenizer and its vocabulary."""
