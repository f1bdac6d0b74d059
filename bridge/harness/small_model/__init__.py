"""The profile for small models. The rest of the harness never imports it."""
