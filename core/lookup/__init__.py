"""The one lookup rule, which the service and the client share. Start at `index`."""
