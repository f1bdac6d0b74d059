"""The room in a browser, and the HTTP and WebSocket API behind it."""
