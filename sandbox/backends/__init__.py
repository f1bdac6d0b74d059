"""Container runtimes that can host a sandbox."""
