"""The continuous-batching loop and its scheduler, page pool and prefix index."""
