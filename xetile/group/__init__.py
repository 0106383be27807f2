"""Work-group pieces over tiles: loaders, writers, packing, main loops and dispatch. Private."""
