"""The hack-house adapter."""
