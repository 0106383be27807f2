"""Wide products on a matrix engine: float32 from bfloat16 parts, and float64 from int8 residues."""
