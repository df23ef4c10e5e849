"""A language model learns a new text: what it learns against how far it moves on general text."""
