"""The vocabulary as plain data, and the rules that every part must agree on. Standard library only."""
