"""Turns the evidence of a task into a verdict."""
