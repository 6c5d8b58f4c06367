"""Messages to a prompt: templates, tool formats and reasoning."""
