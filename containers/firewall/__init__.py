"""Programs that run in the firewall sidecar, with only the image's Python standard library."""
