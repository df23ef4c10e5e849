"""Process groups, DTensors and flat shards. Nothing here knows a kind of layer."""
