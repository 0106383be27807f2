"""The parts of attention that every target shares."""
