"""The web server, its guard, and the routes that are not Cog's."""
