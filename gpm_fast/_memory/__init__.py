"""What recordings leave behind, and its file and report."""
