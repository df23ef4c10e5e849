"""Process groups and DTensors. Nothing here knows a model."""
