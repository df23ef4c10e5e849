"""A language model across domains: forgetting against learning."""
