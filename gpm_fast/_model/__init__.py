"""What a model holds: its layers, their names, and how each parameter is protected."""
