"""What the Discord and Slack adapters share: task threads, buttons and bot tokens."""
