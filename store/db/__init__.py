"""The connection and the tables. Start at `database`."""
