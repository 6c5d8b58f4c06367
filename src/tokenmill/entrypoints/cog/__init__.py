"""All that knows Cog: its worker, its cancels, its schema and its server."""
