"""The RPC protocol between the host and the first process of a container."""
