"""Adapters translate between a user interface or a chat network and the operations of a room."""
