"""The MCP server: a room's tools for an external agent, on stdio and over HTTP."""
