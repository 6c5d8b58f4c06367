"""The one schema of a prediction's inputs, with their limits and other spellings."""
