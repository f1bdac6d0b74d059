"""The `codriver` command. Handlers are imported lazily, so that `--help` stays fast."""
