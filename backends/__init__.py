"""Where the commands and workers keep results: a database, or a service."""
