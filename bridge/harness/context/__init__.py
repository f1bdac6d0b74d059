"""The messages that a model receives, and their compaction."""
