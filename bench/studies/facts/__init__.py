"""New knowledge: a language model learns made-up facts, and should otherwise stay as it was."""
