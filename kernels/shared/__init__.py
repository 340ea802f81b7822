"""What several kernel families use."""
