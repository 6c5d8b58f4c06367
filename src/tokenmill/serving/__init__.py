"""The Cog glue, the settings and the command line."""
