"""The commands. Heavy libraries are imported inside them, so the service runs where torch is absent."""
