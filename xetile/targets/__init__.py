"""One folder for each target, and for what some of them share. Private."""
