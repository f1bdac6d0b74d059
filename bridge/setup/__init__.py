"""Checks for podman, the sandbox image, a model server and a model, and installs them."""
