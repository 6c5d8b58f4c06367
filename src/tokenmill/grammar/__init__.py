"""Schemas, regular expressions, choices and tool calls, enforced through llguidance."""
