"""The sandbox image's build context."""
