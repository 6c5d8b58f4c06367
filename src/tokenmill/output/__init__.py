"""From tokens to the text and tool calls that a caller gets."""
